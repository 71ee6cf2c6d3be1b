"""The operator: a resource in, Kubernetes objects and status out."""
