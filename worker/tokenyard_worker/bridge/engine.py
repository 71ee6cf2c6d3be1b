"""vLLM's `AsyncLLM`, as an `Engine`."""

import asyncio
import gc
import multiprocessing
import signal
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from grpc import StatusCode

from tokenyard_api.errors import ApiError, WorkerError
from tokenyard_api.forwarding import METRICS
from tokenyard_api.options import BridgeOptions
from tokenyard_api.stubs.link_pb2 import EmbedInput, EmbedReply, HttpReply, HttpRequest, ModelCard
from tokenyard_worker.bridge.adapters import VllmAdapters
from tokenyard_worker.bridge.app import admit, exchange
from tokenyard_worker.bridge.compat import card
from tokenyard_worker.bridge.compat import names as vllm
from tokenyard_worker.bridge.compat.adapters import Registry
from tokenyard_worker.bridge.compat.arrivals import once_arrived, watch_first_outputs
from tokenyard_worker.bridge.compat.chat import ChatAnswer, ChatRequest
from tokenyard_worker.bridge.compat.embedding import Embedder
from tokenyard_worker.bridge.compat.errors import engine_died, from_exception
from tokenyard_worker.bridge.compat.follower import Follower
from tokenyard_worker.bridge.compat.launch import Launched
from tokenyard_worker.bridge.compat.packed_ids import accept_packed_ids
from tokenyard_worker.bridge.compat.samples import make_embedding_samples, make_samples
from tokenyard_worker.bridge.compat.sampling import engine_input, request_arguments, sampling_params
from tokenyard_worker.bridge.compat.statistics import Statistics
from tokenyard_worker.bridge.compat.tap import Tap, tap_wanted
from tokenyard_worker.server.engine import Job, Load, Sink
from tokenyard_worker.server.host import in_background
from tokenyard_worker.server.http import error_reply
from tokenyard_worker.server.jobs import invalid, unsupported

HEALTH_SECONDS = 0.5


class VllmEngine:
    def __init__(self, app: Any, options: BridgeOptions, tasks: Sequence[str], launched: Launched) -> None:
        self._app, self._llm, self._renderer = app, app.state.engine_client, app.state.online_renderer
        self._meter = launched.meter
        self._defaults = self._llm.model_config.get_diff_sampling_param()
        self._registry = Registry(app.state)
        self._adapters = VllmAdapters(self._registry, launched.scratch)
        self._tap = Tap(self._llm.output_processor) if tap_wanted() else None
        self._count_steps = Statistics(self._llm.logger_manager).flush if self._tap else lambda: None
        if self._tap:
            # vLLM asks for each request, and transformers looks it up anew each time.
            self._llm.renderer.get_eos_token_id = cache(self._llm.renderer.get_eos_token_id)
            accept_packed_ids(self._llm.renderer)
        self._embedder = Embedder(self._llm, lambda ids: in_background(self.abort(ids)))
        self.commit = launched.commit
        described = card.describe(app.state, launched, options, tasks)
        self.card, self.capabilities, self.server_info, self.kv_event_sources = described
        if self.capabilities.kv_transfer or self.capabilities.encoder_transfer:
            watch_first_outputs(self._llm)

    @classmethod
    async def over(cls, launched: Launched, options: BridgeOptions) -> Self:
        llm, args = launched.llm, launched.args
        await llm.reset_mm_cache()
        tasks = await llm.get_supported_tasks()
        app = vllm.build_app(args, tasks, llm.model_config)
        await vllm.init_app_state(llm, app.state, args, tasks)
        # vLLM's handler of engine errors tells the HTTP server to exit.
        app.state.server = SimpleNamespace(should_exit=False)
        return cls(app, options, tasks, launched)

    @property
    def adapters(self) -> VllmAdapters:
        if not self.capabilities.lora:
            raise WorkerError(StatusCode.FAILED_PRECONDITION, "LoRA is not enabled.")
        return self._adapters

    def load(self) -> Load:
        self._count_steps()
        return self._meter.load()

    async def describe(self) -> ModelCard:
        described = ModelCard()
        if self.capabilities.embed_input == "tokens":
            described.samples.extend(await make_embedding_samples(self._renderer, self._embedder))
        elif not self.card.engine_tokenizes:
            described.samples.extend(await make_samples(self._renderer))
        described.MergeFrom(self.card)
        return described

    async def tokenize(self, text: str) -> list[int]:
        if self._llm.tokenizer is None:
            raise invalid("This engine has no tokenizer. Send token ids.", "prompt")
        return list(await asyncio.to_thread(self._llm.tokenizer.encode, text))

    async def submit(self, job: Job, sink: Sink) -> None:
        self._require_life()
        if job.request.media or job.request.media_io_kwargs.fields:
            raise unsupported(
                "`media` and `media_io_kwargs` are not served. Send images in a chat request.", "media"
            )
        if job.request.priority and not self.capabilities.priority:
            raise invalid("`priority` needs --scheduling-policy priority.", "priority")
        try:
            await self._submit(job, sink)
        except Exception as error:
            raise from_exception(error) from error

    def _require_life(self) -> None:
        """What comes after the engine's death is not to blame for it."""
        if self._llm.errored:
            raise WorkerError(StatusCode.UNAVAILABLE, "The engine has died.")

    async def _submit(self, job: Job, sink: Sink) -> None:
        chat = await ChatRequest.of(self._renderer, job) if job.chat_request else None
        params = sampling_params(job, self._defaults, chat.sampling() if chat else {})
        room = self.card.max_model_len - len(job.prompt)
        params.max_tokens = min(params.max_tokens or room, room)
        answer = await ChatAnswer.start(chat, job, params) if chat else None
        prompt = engine_input(job, params, self.capabilities.resume, keep_packed=self._tap is not None)
        arguments = request_arguments(job) | (chat.reasoning_gate() if chat else {})
        if job.request.lora_name:
            arguments["lora_request"] = self._registry.request_for(job.request.lora_name)
        collector = await self._llm.add_request(job.id, prompt, params, **arguments)
        follower = Follower(job, sink, answer, lambda: in_background(self.abort([job.id])))
        if self._tap:
            self._tap.attach(collector, follower)
        else:
            in_background(follower.drain(collector))

    async def abort(self, job_ids: Sequence[str]) -> None:
        with suppress(vllm.EngineDeadError):
            await self._llm.abort(job_ids)

    def embed(self, inputs: Sequence[EmbedInput]) -> AsyncGenerator[EmbedReply]:
        self._require_life()
        return self._embedder.embed(inputs)

    async def forward(self, request: HttpRequest) -> AsyncGenerator[HttpReply]:
        self._require_life()
        try:
            admit(request, self.capabilities, self._app.state.args.enable_mm_embeds)
        except ApiError as refusal:
            yield error_reply(refusal)
            return
        if request.path == METRICS:
            self._count_steps()
        replies = exchange(self._app, request)
        async with aclosing(once_arrived(replies) if request.transfer else replies) as replies:
            async for reply in replies:
                # vLLM would answer 500, where another worker can do better.
                if self._llm.errored:
                    raise engine_died()
                yield reply

    async def run(self) -> NoReturn:
        cores = multiprocessing.active_children()
        # This logs vLLM's statistics, and freezes the heap so that collecting garbage stays quick.
        async with self._app.router.lifespan_context(self._app):
            gc.set_threshold(50_000)
            while not self._llm.errored:
                await self._pause()
        signals = [
            signal.Signals(-core.exitcode).name for core in cores if core.exitcode and core.exitcode < 0
        ]
        raise RuntimeError(
            "The engine core exited unexpectedly" + "".join(f", on {name}" for name in signals)
        )

    async def _pause(self) -> None:
        """It is cut short by the end of vLLM's output loop, so that new requests soon go elsewhere."""
        if outputs := self._llm.output_handler:
            await asyncio.wait([outputs], timeout=HEALTH_SECONDS)
        else:
            await asyncio.sleep(HEALTH_SECONDS)
