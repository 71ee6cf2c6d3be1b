# litellm --config config.yaml, with LITELLM_MASTER_KEY set. These are examples/gpu.yaml and mock.yaml.
model_list:
  - model_name: chat
    litellm_params:
      model: hosted_vllm/HuggingFaceTB/SmolLM2-135M-Instruct
      api_base: http://chat.default.svc.cluster.local:8000/v1
  - model_name: mock
    litellm_params:
      model: hosted_vllm/mock
      api_base: http://mock.default.svc.cluster.local:8000/v1
