apiVersion: tokenyard.dev/v1alpha1
kind: InferenceDeployment
metadata: {name: tuned}
spec:
  model: Qwen/Qwen3-8B
  capabilities: {lora: true}
  engine:
    args: [--max-loras=4, --max-lora-rank=64]
  adapters:
    - {name: sql, source: example/qwen3-8b-sql}
