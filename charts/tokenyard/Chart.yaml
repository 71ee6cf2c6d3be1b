apiVersion: v2
name: tokenyard
description: A Kubernetes operator that serves language models with vLLM
type: application
version: 0.2.0
appVersion: 0.2.0
# Workers have a native sidecar.
kubeVersion: ">=1.29.0-0"
