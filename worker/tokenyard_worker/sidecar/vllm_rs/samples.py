"""The part of a model's card that comes from asking the engine to tokenize."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from tokenyard_api.stubs.link_pb2 import ModelCard

# Gives None for a request that the model's template rejects.
Tokenize = Callable[[dict[str, Any]], Awaitable[list[int] | None]]


def _chat(**turns: Any) -> dict[str, Any]:
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


_AWKWARD = " Grüße, 世界 🙂\n\tit's  1234567 <b>&amp; "
_IN_PARTS = _chat(user=[{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}])
_JOINED = _chat(user="One.\nTwo.")
_DIALOGUE = _chat(system="Be brief.", user="Hello.", assistant="Hello to you.")
_DIALOGUE["messages"] += _chat(user=_AWKWARD)["messages"]


async def add_samples(card: ModelCard, tokenize: Tokenize) -> None:
    in_parts, joined = [await _add(card, tokenize, request) for request in (_IN_PARTS, _JOINED)]
    # For a template that wants strings, the engine joins the parts with line breaks.
    card.content_format = "string" if in_parts in (joined, None) else "openai"
    for request in (_DIALOGUE, {"prompt": _AWKWARD}):
        await _add(card, tokenize, request)


async def _add(card: ModelCard, tokenize: Tokenize, request: dict[str, Any]) -> list[int] | None:
    if token_ids := await tokenize(request):
        card.samples.add(request=json.dumps(request).encode(), token_ids=token_ids)
    return token_ids
