"""Downloads the models that the cluster's hub mirror serves into the Hugging Face cache."""

from huggingface_hub import snapshot_download

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2")
# Their repositories also hold the weights in several other formats.
NEEDED = ["*.json", "*.txt", "*.jinja", "model.safetensors"]


def download(model: str) -> str:
    return snapshot_download(model, allow_patterns=NEEDED, ignore_patterns=["onnx/*", "openvino/*"])


if __name__ == "__main__":
    for name in MODELS:
        download(name)
