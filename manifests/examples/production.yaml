# A gated model with tools, behind API keys, on a cluster with no GPU to spare.
apiVersion: tokenyard.dev/v1alpha1
kind: InferenceDeployment
metadata: {name: llama}
spec:
  model: meta-llama/Llama-3.3-70B-Instruct
  servedName: llama
  engine:
    args: ["--max-model-len", "32768"]
  workers:
    replicas: 2
    gpus: 4
    rollout: Replace
    resources:
      requests: {cpu: 8, memory: 64Gi}
  capabilities: {toolParser: llama3_json}
  credentials:
    huggingFace: {secret: hf}
    apiKeys: {secret: keys}
  cache: {claim: models}
