"""What may pass through to vLLM's own HTTP handlers. The frontend checks it, and the bridge checks again."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenyard_api.errors import ApiError

NATIVE_GENERATE = "/inference/v1/generate"
# The sidecar's alone, with GET. All the others are POST.
METRICS = "/metrics"

_TOKENIZING = ("/tokenize", "/detokenize")
ROUTES: Mapping[str, tuple[str, ...]] = {
    "generate": (
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        *_TOKENIZING,
    ),
    "embed": ("/v1/embeddings", *_TOKENIZING),
    "rerank": ("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", *_TOKENIZING),
    "classify": ("/classify", *_TOKENIZING),
}

# The key of `extra_args` under which the bridge hands its scheduler the output of another worker.
SENT_KEY = "tokenyard_sent"
# With these, a client could make a worker connect to any address, or take up foreign state.
_STEERING = ("kv_transfer_params", "ec_transfer_params", "kv_hints", SENT_KEY)
_EXTENSIONS = ("vllm_xargs", "extra_args")

# Where a request holds content parts, and where a message or a part holds more of them.
_CONTENT = (
    *("messages", "input", "system", "previous_input_messages", "content_parts"),
    *("query", "queries", "documents", "items", "text_1", "text_2", "data_1", "data_2"),
)
_INNER_CONTENT = ("content", "output", "source")
_MEDIA = {
    *("image", "image_url", "image_pil", "image_embeds", "input_image"),
    *("video", "video_url", "video_embeds", "audio", "audio_url", "audio_embeds", "input_audio"),
}


def guard(body: Mapping[str, Any], multimodal: bool) -> None:
    """Refuse, by name, what a client must not ask of vLLM."""
    guard_steering(body)
    if isinstance(sampling := body.get("sampling_params"), dict):
        guard_steering(sampling)
    if body.get("encoding_format") == "bytes":
        problem = "`bytes` describes its vectors in a header, which is not passed on. Use `bytes_only`."
        raise ApiError(400, problem, "encoding_format")
    if not multimodal and body.get("features"):
        raise ApiError(400, "`features` needs `capabilities.multimodal`, which is off.", "features")
    for field in _CONTENT:
        for kind, part in _media_parts(body.get(field)):
            if not multimodal:
                raise ApiError(400, f"`{kind}` content needs `capabilities.multimodal`, which is off.", field)
            if not all(url.startswith("data:") for url in _urls(part)):
                raise ApiError(400, f"`{kind}` content must be a data: URL. No other is fetched.", field)


def guard_steering(fields: Mapping[str, Any]) -> None:
    extensions = [fields[name] for name in _EXTENSIONS if isinstance(fields.get(name), dict)]
    for key in _STEERING:
        if fields.get(key) or any(key in extension for extension in extensions):
            raise ApiError(400, f"`{key}` steers transfers between workers, and a client cannot set it.", key)


def _media_parts(content: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """vLLM knows a part by its `type` or, without one, by its keys."""
    pending = [content]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += (element for element in item if isinstance(element, list | dict))
        elif isinstance(item, dict):
            names = [str(item.get("type")), *(key for key, value in item.items() if value is not None)]
            if kind := next((name for name in names if name in _MEDIA), None):
                yield kind, item
            pending += (item[field] for field in _INNER_CONTENT if field in item)


def _urls(part: Mapping[str, Any]) -> Iterator[str]:
    for key in ("image_url", "video_url", "audio_url", "source", "url"):
        value = part.get(key)
        url = value.get("url") if isinstance(value, dict) else value
        if url is not None:
            yield str(url)
