from pathlib import Path

import pytest

from tests.support.engines import MODEL, require_vllm


@pytest.fixture(scope="session")
def thinking_model(tmp_path_factory):
    """The test model, with four spare tokens renamed to the markers of reasoning and tool calls."""
    require_vllm()
    from huggingface_hub import snapshot_download

    folder = tmp_path_factory.mktemp("thinking")
    names = {
        "<repo_name>": "<think>",
        "<reponame>": "</think>",
        "<file_sep>": "<tool_call>",
        "<filename>": "</tool_call>",
    }
    files = [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ]
    source = Path(snapshot_download(MODEL, allow_patterns=files))
    for name in files[:-1]:
        text = (source / name).read_text()
        for old, new in names.items():
            text = text.replace(old, new)
        (folder / name).write_text(text)
    (folder / files[-1]).symlink_to(source / files[-1])
    return str(folder)


@pytest.fixture(scope="session")
def vllm_config(thinking_model):
    """Enough of vLLM in this process to run its parsers and its output processor, without an engine."""
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig

    return VllmConfig(
        model_config=ModelConfig(thinking_model, max_model_len=1024), device_config=DeviceConfig("cpu")
    )
