"""The routes that need a worker: each request takes the fast path, or goes to vLLM's own handler."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from aiohttp import web

from tokenyard_api import forwarding
from tokenyard_api.errors import ApiError
from tokenyard_api.options import FrontendOptions
from tokenyard_api.stubs.link_pb2 import Capabilities
from tokenyard_frontend.dialects.chat import ChatReply
from tokenyard_frontend.dialects.completions import CompletionReply
from tokenyard_frontend.dialects.embeddings.reply import EmbeddingReply
from tokenyard_frontend.dialects.forwarded import pass_through
from tokenyard_frontend.dialects.native import NativeReply
from tokenyard_frontend.dialects.reply import Reply
from tokenyard_frontend.media import images
from tokenyard_frontend.models.conversation import NeedsEngine
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.pools.fleet import Fleet
from tokenyard_frontend.pools.job import ModelReplaced
from tokenyard_frontend.server import bodies
from tokenyard_frontend.server.call import Call

T = TypeVar("T")

PATHS = {forwarding.NATIVE_GENERATE, *(path for paths in forwarding.ROUTES.values() for path in paths)}
# A larger body is parsed and tokenized in a thread, while the other streams flow.
_INLINE_BYTES = 32 * 1024
# A frontend has one core, and each prompt that is being tokenized takes much memory.
_THREADS = ThreadPoolExecutor(2)


class Inference:
    def __init__(self, options: FrontendOptions, fleet: Fleet) -> None:
        self._options, self._fleet = options, fleet

    async def serve(self, call: Call) -> web.StreamResponse:
        self._check_route(call.route)
        self._fleet.check_room()
        while True:
            # It has its place in the queue from here on, so nothing later can refuse it for lack of one.
            self._fleet.preparing += 1
            try:
                if not call.raw:
                    await self._read(call)
                answer = await self._plan_answer(call)
            finally:
                self._fleet.preparing -= 1
            with suppress(ModelReplaced):
                return await answer

    async def _read(self, call: Call) -> None:
        call.raw = await bodies.read(call.http, self._options)
        await _compute(call, lambda: self._parse(call))
        if self._options.multimodal:
            call.images, call.raw = await images.admit(call.body, call.raw, self._options)

    def _check_route(self, route: str) -> None:
        task = self._options.task
        if route == forwarding.NATIVE_GENERATE:
            if not self._options.native_generate:
                raise ApiError(501, f"{route} needs `capabilities.nativeGenerate`, which is off.")
        elif route not in forwarding.ROUTES[task]:
            served = ", ".join(forwarding.ROUTES[task])
            raise ApiError(
                404, f"This deployment's task is `{task}`, so it has no {route}. It serves: {served}."
            )

    def _parse(self, call: Call) -> None:
        call.body = body = bodies.parse(call.raw, self._options)
        if not isinstance(body.get("model"), str | None):
            raise ApiError(400, "`model` must be a string.", "model")
        forwarding.guard(body, self._options.multimodal, urls=True)
        if (choices := _count_choices(call)) > self._options.choices:
            problem = f"{choices} choices are more than {self._options.choices} (frontend.limits.choices)."
            raise ApiError(400, problem, "n")

    async def _plan_answer(self, call: Call) -> Awaitable[web.StreamResponse]:
        worker, model = await self._fleet.worker_for(call.body.get("model"))
        capabilities = worker.state.capabilities
        try:
            reply = await _compute(call, lambda: self._prepare(call, model, capabilities))
        except NeedsEngine as need:
            if not capabilities.forward:
                problem = f"{need} needs vLLM's own handlers, which only `engine.server: bridge` has."
                raise ApiError(501, problem, need.field) from None
            if call.priority and not capabilities.priority:
                raise ApiError(400, "`priority` needs --scheduling-policy priority.", "priority") from None
            return pass_through(call, self._fleet.dispatcher, model.fingerprint)
        return reply.run()

    def _prepare(self, call: Call, model: Model, capabilities: Capabilities) -> Reply | EmbeddingReply:
        if call.route == "/v1/embeddings" and capabilities.embed_input:
            return EmbeddingReply(call, self._fleet.dispatcher, model, self._options.choices)
        if call.images:
            raise NeedsEngine(None, "An image")
        if model.engine_tokenizes:
            raise NeedsEngine(None, f"Tokenizing in the engine ({model.engine_tokenizes})")
        match call.route:
            case "/v1/chat/completions":
                return ChatReply(call, self._fleet.dispatcher, model, capabilities)
            case "/v1/completions":
                return CompletionReply(call, self._fleet.dispatcher, model)
            case forwarding.NATIVE_GENERATE:
                return NativeReply(call, self._fleet.dispatcher, model)
        raise NeedsEngine(None, call.route)


async def _compute(call: Call, work: Callable[[], T]) -> T:
    if len(call.raw) <= _INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


def _count_choices(call: Call) -> int:
    prompt = call.body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    try:
        return prompts * int(float(call.body.get("n") or 1))
    except (TypeError, ValueError, OverflowError):
        return prompts  # the request's own validation names the fault
