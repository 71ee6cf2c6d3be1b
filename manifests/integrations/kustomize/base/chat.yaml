apiVersion: tokenyard.dev/v1alpha1
kind: InferenceDeployment
metadata: {name: chat}
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
