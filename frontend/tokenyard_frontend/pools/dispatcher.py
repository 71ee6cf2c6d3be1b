"""Places jobs on workers, queues them by priority while no worker has room, and moves them on failure."""

import asyncio
from bisect import bisect_left, insort
from collections.abc import Callable
from operator import attrgetter
from time import monotonic

from grpc import StatusCode

from tokenyard_api.errors import ApiError, WorkerError
from tokenyard_frontend import metrics
from tokenyard_frontend.pools import routing
from tokenyard_frontend.pools.job import Job, ModelReplaced
from tokenyard_frontend.pools.prefix_index import Caches
from tokenyard_frontend.workers.worker import Worker

# A request may be what kills the engines.
_MOST_CRASHES = 2
_MOST_FAILURES_IN_A_ROW = 6
_PAUSE = 0.1
_order = attrgetter("order")


class Dispatcher:
    def __init__(self, patience: float, unavailable: Callable[[], ApiError]) -> None:
        """A job waits `patience` seconds while no worker of its model is ready, then gets `unavailable`."""
        self._patience, self._unavailable = patience, unavailable
        self.ready: list[Worker] = []
        self.caches = Caches()
        self.queue: list[Job] = []
        self.running: set[Job] = set()
        # Those of the other pools, which work for this one's jobs.
        self.helpers: dict[str, Dispatcher] = {}

    def submit(self, job: Job) -> None:
        if not job.done:
            insort(self.queue, job, key=_order)
            self._place()

    def finish(self, job: Job) -> None:
        """Ends a job wherever it is. Calling it again does nothing."""
        if job.done:
            return
        job.done = True
        if job.worker:
            self._vacate(job, job.worker)
            self._place()
        elif self.queue[(at := bisect_left(self.queue, job.order, key=_order)) : at + 1] == [job]:
            del self.queue[at]

    def fail(self, job: Job, error: ApiError) -> None:
        if not job.done:
            self.finish(job)
            job.fail(error)

    def retry(self, job: Job, error: WorkerError) -> None:
        if (worker := job.worker) is None:
            return
        self._vacate(job, worker)
        job.failed_on = worker
        job.failures += 1
        # An engine that has died may be tried again before that is known, and it has still died only once.
        if error.code == StatusCode.ABORTED and job.died != job.instance:
            job.died = job.instance
            job.crashes += 1
        job.crashes += error.code == StatusCode.INTERNAL
        if not error.retry or job.failures >= _MOST_FAILURES_IN_A_ROW:
            self.fail(job, error.for_client())
        elif job.crashes >= _MOST_CRASHES:
            self.fail(job, ApiError(500, f"Two engines failed while they ran this request: {error.message}"))
        elif not job.can_move:
            self.fail(job, ApiError(503, f"The worker was lost, and this reply cannot move: {error.message}"))
        else:
            metrics.FAILOVERS.labels(error.code.name).inc()
            # A worker that refuses it again and again needs a moment to say that it is not ready.
            asyncio.get_running_loop().call_later(_PAUSE * (job.failures - 1), self.submit, job)
        self._place()

    def workers_changed(self, ready: list[Worker]) -> None:
        self.ready = ready
        self._place()
        self.expire()

    def expire(self) -> None:
        """Ends the jobs that have been without a worker of their model for too long. Call it often."""
        now = monotonic()
        for job in self.queue.copy():
            if any(map(job.fits, self.ready)):
                job.stranded_since = None
            elif self.ready and not job.replied:
                self.fail(job, ModelReplaced())
            elif job.stranded_since is None:
                job.stranded_since = now
            elif now - job.stranded_since > self._patience:
                self.fail(job, self._unavailable())

    def _place(self) -> None:
        at = 0
        while at < len(self.queue):
            job = self.queue[at]
            worker, cached = routing.choose(self.ready, job)
            if worker:
                del self.queue[at]
                job.worker, job.stranded_since = worker, None
                job.engine_adapter, job.instance = worker.serves[job.fingerprint], worker.state.instance
                if job.home:
                    job.home.worker = worker
                worker.jobs.add(job)
                job.backlog = max(0, job.tracked_prompt - cached)
                worker.load.add(1, job.backlog)
                self.running.add(job)
                job.start(worker)
            elif any(worker.room for worker in self.ready):
                at += 1  # there is room, but for another model
            else:
                return

    def _vacate(self, job: Job, worker: Worker) -> None:
        job.stop()
        job.worker = None
        worker.jobs.remove(job)
        worker.load.add(-1, -job.backlog)
        job.backlog = 0
        self.running.discard(job)
