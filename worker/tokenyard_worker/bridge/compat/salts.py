"""Keeps the caches of forwarded requests apart by their `cache_salt`, in which the frontend names the caller.

vLLM salts only its KV cache. It knows a processed or encoded image by its content, or by the `uuid` that a
client gave it, so one caller could time another's image, or name it.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

SALT: ContextVar[str | None] = ContextVar("salt", default=None)


def salt_media(renderer: Any) -> None:
    process = renderer._process_multimodal_async

    def salted(prompt: Any, media: Mapping[str, Any], *, media_io_kwargs: Any = None, **more: Any) -> Any:
        if salt := SALT.get():
            # The media have been read by now, so these options go only into their hashes.
            given = media_io_kwargs or {}
            media_io_kwargs = {kind: {**given.get(kind, {}), "cache_salt": salt} for kind in media}
        return process(prompt, media, media_io_kwargs=media_io_kwargs, **more)

    renderer._process_multimodal_async = salted
