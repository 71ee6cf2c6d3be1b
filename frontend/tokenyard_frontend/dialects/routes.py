"""Which dialect answers a request: one of the fast path, or vLLM's own handler."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tokenyard_api import forwarding
from tokenyard_api.errors import ApiError
from tokenyard_api.stubs.link_pb2 import Capabilities
from tokenyard_frontend.dialects.chat import ChatReply
from tokenyard_frontend.dialects.completions import CompletionReply
from tokenyard_frontend.dialects.embeddings.inputs import read_request
from tokenyard_frontend.dialects.embeddings.reply import EmbeddingReply
from tokenyard_frontend.dialects.forwarded import ForwardedReply
from tokenyard_frontend.dialects.native import NativeReply
from tokenyard_frontend.dialects.replies import Events, Reply
from tokenyard_frontend.dialects.requests import ChatRequest, CompletionRequest, convert, leave_to_engine
from tokenyard_frontend.models.conversation import NeedsEngine
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.request import Request

T = TypeVar("T")

# A larger body is parsed and tokenized in a thread, while the other streams flow.
_INLINE_BYTES = 32 * 1024
# A frontend has one core, and each prompt that is being tokenized takes much memory.
_THREADS = ThreadPoolExecutor(2)
# For each route, the fields of which a body must have at least one.
_REQUIRED = {
    "/v1/chat/completions": ("messages",),
    "/v1/completions": ("prompt", "prompt_embeds"),
    "/v1/embeddings": ("input", "messages"),
    "/v1/messages": ("messages",),
    "/v1/messages/count_tokens": ("messages",),
    "/v1/responses": ("input",),
    "/classify": ("input", "messages"),
    "/tokenize": ("prompt", "messages"),
    "/detokenize": ("tokens",),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), ("documents",)),
    **dict.fromkeys(("/score", "/v1/score"), ("documents", "items", "text_2", "data_2")),
    forwarding.NATIVE_GENERATE: ("token_ids",),
}


def check(request: Request) -> None:
    """Refuses what is wrong whatever the model is."""
    fields = _REQUIRED[request.route]
    if all(request.body.get(field) is None for field in fields):
        raise ApiError(400, f"`{fields[0]}` is required.", fields[0])
    with suppress(NeedsEngine):
        if request.route == "/v1/embeddings":
            read_request(request.body)
        elif request.route in ("/v1/chat/completions", "/v1/completions"):
            leave_to_engine(request.body)
            convert(
                request.body, ChatRequest if request.route == "/v1/chat/completions" else CompletionRequest
            )


async def plan(request: Request, model: Model, capabilities: Capabilities, events: Events) -> Reply:
    return await compute(len(request.raw), lambda: _plan(request, model, capabilities, events))


async def compute(body_bytes: int, work: Callable[[], T]) -> T:
    if body_bytes <= _INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


def _plan(request: Request, model: Model, capabilities: Capabilities, events: Events) -> Reply:
    try:
        return _on_the_fast_path(request, model, capabilities, events)
    except NeedsEngine as need:
        if not capabilities.forward:
            problem = f"{need} needs vLLM's own handlers, which only `engine.server: bridge` has."
            raise ApiError(501, problem, need.field) from None
    if request.priority and not capabilities.priority:
        raise ApiError(400, "`priority` needs --scheduling-policy priority.", "priority")
    return ForwardedReply(request, events)


def _on_the_fast_path(request: Request, model: Model, capabilities: Capabilities, events: Events) -> Reply:
    if request.route == "/v1/embeddings" and capabilities.embed_input:
        return EmbeddingReply(request, model)
    if request.images:
        raise NeedsEngine(None, "An image")
    if model.engine_tokenizes:
        raise NeedsEngine(None, f"Tokenizing in the engine ({model.engine_tokenizes})")
    match request.route:
        case "/v1/chat/completions":
            return ChatReply(request, events, model, capabilities)
        case "/v1/completions":
            return CompletionReply(request, events, model)
        case forwarding.NATIVE_GENERATE:
            return NativeReply(request, events, model)
    raise NeedsEngine(None, request.route)
