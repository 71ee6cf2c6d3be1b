apiVersion: tokenyard.dev/v1alpha1
kind: InferenceDeployment
metadata: {name: vision}
spec:
  model: Qwen/Qwen2-VL-7B-Instruct
  workers: {replicas: 2}
  prefill: {replicas: 1}
  encode: {replicas: 1}
  mediaHosts: [images.example.com]
