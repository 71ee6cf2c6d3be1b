"""One worker, as a frontend sees it: its state, and the link to it while it is ready."""

import asyncio
import logging
import sys
from contextlib import suppress
from typing import Protocol

from grpc import StatusCode

from tokenyard_api.connections import ATTEMPT_TIMEOUT, ChannelPool
from tokenyard_api.errors import WorkerError
from tokenyard_api.options import FrontendOptions
from tokenyard_api.stubs.link_pb2 import DescribeRequest, ModelCard, WatchRequest, WorkerState
from tokenyard_api.stubs.link_pb2_grpc import LinkStub, WorkerStub
from tokenyard_frontend.models.library import Library
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.pools.job import Job
from tokenyard_frontend.pools.prefix_index import Caches
from tokenyard_frontend.workers.calls import worker_errors
from tokenyard_frontend.workers.connect import connect
from tokenyard_frontend.workers.link import Link
from tokenyard_frontend.workers.load import Load
from tokenyard_frontend.workers.pairing import Pairing

log = logging.getLogger(__name__)

_RECONNECT_PAUSE = 0.25
# A few long prompts fill a prefill worker's steps. The rest wait here, where they can still be cancelled.
_LEGS_AT_ONCE = 8


class Observer(Protocol):
    def worker_changed(self) -> None: ...
    def job_lost(self, job: Job, error: WorkerError) -> None: ...


class Worker:
    _channels: ChannelPool

    def __init__(self, address: str, options: FrontendOptions, library: Library, observer: Observer) -> None:
        self.address = address
        self._options, self._library, self._observer = options, library, observer
        self.state = WorkerState()
        self.model: Model | None = None
        # The model and its loaded adapters by name; and by fingerprint, what the engine calls each.
        self.models: dict[str, Model] = {}
        self.serves: dict[str, str] = {}
        # Stands for it in `Caches`, while its cache is followed.
        self.bit = 0
        self._following: asyncio.Task[None] | None = None
        self.link: Link | None = None
        self.jobs: set[Job] = set()
        self.load = Load()
        self.pairing = Pairing()
        # Whether DNS still names it, and why it cannot be reached or used.
        self.listed = True
        self.problem = ""
        self._attachment: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return self.link is not None and self.state.phase == WorkerState.READY

    @property
    def settled(self) -> bool:
        """Whether it is known yet if this worker can be used."""
        return (
            self.ready
            or bool(self.problem)
            or bool(self.state.name and self.state.phase != WorkerState.READY)
        )

    @property
    def room(self) -> int:
        """For a few more than the engine runs at once, so that it never waits for the next."""
        most = _LEGS_AT_ONCE if self.state.pool == "prefill" else self.state.max_running or sys.maxsize
        return max(0, most + most // 4 + 1 - len(self.jobs))

    def bulk(self) -> LinkStub:
        return LinkStub(self._channels.bulk())

    def follow_cache(self, caches: Caches) -> None:
        """Until its engine is lost."""
        if not self._following:
            bit = self.bit = caches.join()
            self._following = asyncio.create_task(self._follow_cache(caches, bit))
            self._following.add_done_callback(lambda _: caches.leave(bit))

    async def _follow_cache(self, caches: Caches, bit: int) -> None:
        call = WorkerStub(self._channels.urgent).WatchCache(WatchRequest())
        try:
            # If the worker has no such call, it gets requests by its load alone.
            with suppress(WorkerError), worker_errors():
                await caches.follow(bit, call)
            await asyncio.Future()
        finally:
            call.cancel()

    async def run(self) -> None:
        """Returns once the worker is neither reachable nor listed: DNS alone never drops a live link."""
        while self.listed:
            try:
                with worker_errors():
                    await self._watch()
            except WorkerError as error:
                self._detach(WorkerError(StatusCode.UNAVAILABLE, error.message), WorkerState())
            await asyncio.sleep(_RECONNECT_PAUSE)

    async def _watch(self) -> None:
        try:
            self._channels = ChannelPool(self.address, self._options.link_tls)
        except OSError as error:
            raise WorkerError(
                StatusCode.UNAVAILABLE, f"The link's certificate is unreadable: {error}"
            ) from None
        try:
            call = WorkerStub(self._channels.urgent).Watch(WatchRequest())
            while True:
                async with asyncio.timeout(self._options.worker_silence):
                    state = await call.read()
                if not isinstance(state, WorkerState):
                    raise WorkerError(StatusCode.UNAVAILABLE, "The worker shut down.")
                self._take_state(state)
        except TimeoutError:
            raise WorkerError(StatusCode.UNAVAILABLE, "The worker stopped answering.") from None
        finally:
            await self._channels.close()

    def _take_state(self, state: WorkerState) -> None:
        before, serving = self.state, state.phase in (WorkerState.READY, WorkerState.DRAINING)
        if self._attachment and not (serving and state.instance == before.instance):
            self._detach(WorkerError(StatusCode.ABORTED, state.detail or "The engine stopped."), state)
        self.state = state
        self.load.add(max(len(self.jobs), state.running + state.waiting) - self.load.requests)
        if state.phase != WorkerState.READY:
            self.problem = ""
        elif not self._attachment:
            self._attachment = asyncio.create_task(self._attach())
        if (state.name, state.phase, state.adapters) != (before.name, before.phase, before.adapters):
            self._list_models()
            self._observer.worker_changed()

    def _list_models(self) -> None:
        if model := self.model:
            self.models, self.serves = dict.fromkeys(model.names, model), {model.fingerprint: ""}
            for adapter in self.state.adapters:
                if adapter.engine_name and adapter.name not in model.names:
                    adapted = self.models[adapter.name] = model.with_adapter(adapter)
                    self.serves[adapted.fingerprint] = adapter.engine_name

    async def _attach(self) -> None:
        """If this ends, the next state that says READY tries again."""
        try:
            with worker_errors():
                self.model = await self._library.get(self.state.fingerprint, self._describe)
                stub = LinkStub(self._channels.urgent)
                call = await connect(self.address, self.state.pipe_port, self._options.link_tls, stub)
                self.link, self.problem, self.pairing = Link(call), "", Pairing()
                self._list_models()
                log.info("Worker is ready", extra={"worker": self.state.name, "address": self.address})
                self._observer.worker_changed()
                await self.link.run()
            raise WorkerError(StatusCode.OK, "The worker closed the link.")
        except WorkerError as error:
            code = error.code if error.code == StatusCode.ABORTED else StatusCode.UNAVAILABLE
            self._detach(WorkerError(code, error.message), self.state)

    async def _describe(self) -> ModelCard:
        card: ModelCard = await self.bulk().Describe(DescribeRequest(), timeout=3 * ATTEMPT_TIMEOUT)
        return card

    def _detach(self, error: WorkerError, state: WorkerState) -> None:
        if self.link:
            extra = {"worker": self.state.name, "cause": error.message, "requests": len(self.jobs)}
            log.warning("Lost a worker", extra=extra)
        for task in filter(None, (self._attachment, self._following)):
            task.cancel()
        self.link = self._attachment = self._following = None
        self.bit = 0
        self.state, self.problem = state, error.message
        self._observer.worker_changed()
        for job in list(self.jobs):
            self._observer.job_lost(job, error)
