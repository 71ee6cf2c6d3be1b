resources: [../base]
patches:
  # A list in such a patch, like `args`, replaces the base's.
  - patch: |
      apiVersion: tokenyard.dev/v1alpha1
      kind: InferenceDeployment
      metadata: {name: chat}
      spec:
        workers: {autoscaling: {min: 2, max: 8}}
        credentials: {apiKeys: {secret: keys}}
