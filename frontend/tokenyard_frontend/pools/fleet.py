"""All the workers of a deployment, and the admission of requests to them."""

import asyncio
from contextlib import suppress
from time import monotonic

from tokenyard_api.errors import ApiError, WorkerError
from tokenyard_api.options import FrontendOptions
from tokenyard_api.stubs.link_pb2 import WorkerState
from tokenyard_frontend.models.library import Library
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.pools import discovery
from tokenyard_frontend.pools.catalogue import Catalogue
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.pools.job import Job
from tokenyard_frontend.workers.worker import Worker

_TICK = 1.0
# Seconds for a first answer. Where names outside the cluster do not resolve, a pool without pods gets none.
_DNS_PATIENCE = 15


class Fleet:
    def __init__(self, options: FrontendOptions, library: Library) -> None:
        self._options, self._library = options, library
        self.dispatcher = Dispatcher(options.wait_for_worker, self.unavailable)
        self.dispatcher.helpers = {pool: Dispatcher(0, self.unavailable) for pool in ("prefill", "encode")}
        self.workers: dict[str, Worker] = {}
        self.catalogue = Catalogue(options)
        # Whether any request has asked for a worker, and when one last had or awaited one.
        self.asked, self._last_busy = False, monotonic()
        # Whether each worker of the first DNS answer has been tried.
        self.settled = False
        self._resolved: dict[str, set[str]] = {}
        self._last_ready = -float("inf")
        self._changed = asyncio.Event()
        # Requests that are admitted and not yet submitted, and those of them that wait for a worker.
        self.preparing = self._held = 0
        self._closed: ApiError | None = None
        self._dns_deadline = monotonic() + _DNS_PATIENCE

    @property
    def queued(self) -> int:
        return len(self.dispatcher.queue) + self._held

    @property
    def _busy(self) -> bool:
        return bool(self.queued or self.dispatcher.running)

    def idle_seconds(self) -> float:
        return 0.0 if self._busy else monotonic() - self._last_busy

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._expire())
            while True:
                for address in await self._resolve():
                    self.workers[address] = Worker(address, self._options, self._library, self)
                    tasks.create_task(self._follow(self.workers[address]))
                self.worker_changed()
                await asyncio.sleep(_TICK)

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            if self._busy:
                self._last_busy = monotonic()
            for dispatcher in (self.dispatcher, *self.dispatcher.helpers.values()):
                dispatcher.expire()

    async def _resolve(self) -> set[str]:
        """The addresses that are new."""
        for target in self._options.workers:
            if (found := await discovery.resolve(target)) is not None:
                self._resolved[target] = found
        listed = set[str]().union(*self._resolved.values())
        for address, worker in self.workers.items():
            worker.listed = address in listed
        return listed - self.workers.keys()

    async def _follow(self, worker: Worker) -> None:
        await worker.run()
        del self.workers[worker.address]

    def worker_changed(self) -> None:
        for name, helpers in self.dispatcher.helpers.items():
            helpers.workers_changed(self._ready(name))
        ready = self._ready("workers")
        if ready or self.dispatcher.ready:
            self._last_ready = monotonic()
        self.catalogue.update(ready)
        if self._resolved.keys() >= set(self._options.workers) or monotonic() > self._dns_deadline:
            self.settled = self.settled or all(worker.settled for worker in self.workers.values())
        self.dispatcher.workers_changed(ready)
        for pool in (self.dispatcher, self.dispatcher.helpers["prefill"]):
            for worker in pool.ready:
                # What a lone worker has cached matters only for whether to use the prefill pool.
                if len(pool.ready) > 1 or (pool is self.dispatcher and worker.state.capabilities.kv_transfer):
                    worker.follow_cache(pool.caches)
        self._changed.set()
        self._changed.clear()

    def _ready(self, pool: str) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.ready and worker.state.pool == pool]

    def job_lost(self, job: Job, error: WorkerError) -> None:
        owners = (helpers for helpers in self.dispatcher.helpers.values() if job in helpers.running)
        next(owners, self.dispatcher).retry(job, error)

    def check_room(self) -> None:
        queue, ready = self.dispatcher.queue, self.dispatcher.ready
        waiting = len(queue) + self.preparing
        if (excess := waiting - self._options.queue) < 0:
            return
        # Room that is left while requests wait is of no use to them.
        if queue or self._held or excess >= sum(worker.room for worker in ready):
            raise ApiError(429, f"The workers are busy, and {waiting} requests wait already.")

    async def worker_for(self, name: str | None) -> tuple[Worker, Model]:
        """A ready worker that serves this name, and the model for which to prepare the request.

        Requests are held through a short outage, while an adapter loads, and while a deployment wakes from
        zero. Otherwise there is no sense in waiting, and they get the reason at once.
        """
        found = self.catalogue.find(name)
        self.asked, self._last_busy = True, monotonic()
        if found:
            return found
        since = monotonic() if self._options.scales_to_zero or self.dispatcher.ready else self._last_ready
        self._held += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(max(0.0, since + self._options.wait_for_worker - monotonic())):
                    while not (found := self.catalogue.find(name)):
                        if self._closed:
                            raise self._closed
                        await self._changed.wait()
                    return found
        finally:
            self._held -= 1
        if self.dispatcher.ready and name in self.catalogue.adapters():
            raise ApiError(503, f"No worker has loaded the adapter `{name}` yet.", "model")
        raise self.unavailable()

    def unavailable(self) -> ApiError:
        own = (worker for worker in self.workers.values() if worker.state.pool not in self.dispatcher.helpers)
        causes = sorted({_why_not_ready(worker) for worker in own if not worker.ready})
        if self.dispatcher.ready:
            causes.insert(0, "The ready workers serve another model.")
        return ApiError(503, "No worker is ready. " + (" ".join(causes[:3]) or "No worker pod is running."))

    def close(self, error: ApiError) -> None:
        self._closed = error
        self._changed.set()
        self._changed.clear()
        for job in [*self.dispatcher.queue, *self.dispatcher.running]:
            self.dispatcher.fail(job, error)


def _why_not_ready(worker: Worker) -> str:
    state = worker.state
    if not state.name:
        return f"The worker at {worker.address} cannot be reached."
    match state.phase:
        case WorkerState.FAILED:
            return f"{state.name} failed ({state.reason}): {state.detail.rstrip('.')}."
        case WorkerState.DRAINING:
            return f"{state.name} is shutting down."
    return f"{state.name} is starting: {(state.detail or worker.problem or 'connecting').rstrip('.')}."
