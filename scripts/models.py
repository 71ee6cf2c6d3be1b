"""Downloads the models that the cluster's hub mirror serves into the Hugging Face cache."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2")
# Their repositories also hold the weights in several other formats.
NEEDED = ("*.json", "*.txt", "*.jinja", "model.safetensors")
WITHOUT_WEIGHTS = ("*.json", "*.txt", "*.jinja")


@cache
def commit(model: str) -> str:
    """The one that the bridge loads. Asked for a branch's commit, a mirror may name one that it lacks."""
    return Path(hf_hub_download(model, "config.json")).parent.name


def download(model: str, files: Sequence[str] = NEEDED) -> str:
    return snapshot_download(
        model, revision=commit(model), allow_patterns=list(files), ignore_patterns=["onnx/*", "openvino/*"]
    )


if __name__ == "__main__":
    for name in MODELS:
        download(name)
