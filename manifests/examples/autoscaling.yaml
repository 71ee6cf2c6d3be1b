apiVersion: tokenyard.dev/v1alpha1
kind: InferenceDeployment
metadata: {name: elastic}
spec:
  model: Qwen/Qwen3-8B
  workers:
    autoscaling: {min: 0, max: 8, targetRequests: 32, idleAfter: 10m}
  # A wake then reads the weights from here, and not from the hub.
  cache: {claim: models}
