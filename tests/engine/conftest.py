import pytest


@pytest.fixture(scope="session")
def vllm_config(thinking_model):
    """Enough of vLLM in this process to run its parsers and its output processor, without an engine."""
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig

    return VllmConfig(
        model_config=ModelConfig(thinking_model, max_model_len=1024), device_config=DeviceConfig("cpu")
    )
