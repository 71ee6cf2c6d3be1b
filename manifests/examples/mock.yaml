# A simulated model, to try a cluster with no GPU and no download.
apiVersion: tokenyard.dev/v1alpha1
kind: InferenceDeployment
metadata: {name: mock}
spec:
  model: mock
  engine: {server: mock}
  workers: {gpus: 0}
