"""The way of inputs to the workers.

Each input is a job of its own, so a large batch spreads over the workers, and only what a lost worker
held is done again. A gRPC call costs more than an input does, so the inputs that are placed on a worker
at about the same time travel in one call, a parcel, whichever requests they belong to.
"""

import asyncio
from abc import abstractmethod
from weakref import WeakValueDictionary

from grpc import StatusCode

from tokenyard_api.errors import WorkerError
from tokenyard_api.stubs.link_pb2 import Embedding, EmbedInput, EmbedRequest
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.pools.job import Job
from tokenyard_frontend.workers.calls import worker_errors
from tokenyard_frontend.workers.worker import Worker

# A larger input has a parcel of its own. The count bounds the size of the replies.
_MOST_BYTES = 2**20
_MOST_INPUTS = 256
# Seconds for which a parcel waits for more inputs, if its worker has other work meanwhile.
_LINGER = 0.004
# Seconds in which a worker whose engine has died is known to be lost.
_OBITUARY = 5.0

_newest: "WeakValueDictionary[Worker, Parcel]" = WeakValueDictionary()


class EmbedJob(Job):
    def __init__(self, dispatcher: Dispatcher, fingerprint: str, message: EmbedInput) -> None:
        super().__init__(fingerprint, message.priority)
        self.message, self.size = message, message.ByteSize()
        self._dispatcher = dispatcher
        self._parcel: Parcel | None = None

    @abstractmethod
    def take(self, embedding: Embedding) -> None: ...

    @property
    def replied(self) -> bool:
        return False

    @property
    def can_move(self) -> bool:
        return True

    def start(self, worker: Worker) -> None:
        parcel = _newest.get(worker)
        if not (parcel and parcel.room_for(self)):
            parcel = _newest[worker] = Parcel(self._dispatcher, worker)
        parcel.add(self)
        self._parcel = parcel

    def stop(self) -> None:
        if self._parcel:
            self._parcel.withdraw(self)
            self._parcel = None


class Parcel:
    def __init__(self, dispatcher: Dispatcher, worker: Worker) -> None:
        self._dispatcher, self._worker = dispatcher, worker
        self._awaited: set[EmbedJob] = set()
        self._size = 0
        self._sealed = False
        self._journey = asyncio.create_task(self._travel(_LINGER if len(worker.jobs) > 1 else 0))

    def room_for(self, job: EmbedJob) -> bool:
        return not self._sealed and len(self._awaited) < _MOST_INPUTS and self._size + job.size <= _MOST_BYTES

    def add(self, job: EmbedJob) -> None:
        self._awaited.add(job)
        self._size += job.size

    def withdraw(self, job: EmbedJob) -> None:
        """The engine can be told only to drop all of a parcel, so that waits for the last input."""
        if job in self._awaited:
            self._awaited.remove(job)
            if not self._awaited:
                self._sealed = True
                self._journey.cancel()

    async def _travel(self, linger: float) -> None:
        await asyncio.sleep(linger)
        self._sealed = True
        try:
            with worker_errors():
                await self._call(self._in_order())
        except WorkerError as error:
            if error.code == StatusCode.ABORTED:
                # Losing the worker moves its jobs. Any sooner, they could meet the same dead engine again.
                await asyncio.sleep(_OBITUARY)
            for job in self._in_order():
                self._dispatcher.retry(job, error)

    def _in_order(self) -> list[EmbedJob]:
        return sorted(self._awaited, key=lambda job: job.order)

    async def _call(self, jobs: list[EmbedJob]) -> None:
        call = self._worker.bulk().Embed(EmbedRequest(inputs=[job.message for job in jobs]))
        try:
            async for reply in call:
                for embedding in reply.embeddings:
                    self._deliver(jobs[embedding.index], embedding)
        finally:
            call.cancel()
        if self._awaited:
            raise WorkerError(StatusCode.OK, "The worker ended the call without an embedding.")

    def _deliver(self, job: EmbedJob, embedding: Embedding) -> None:
        if job not in self._awaited:
            return
        self._awaited.remove(job)
        if embedding.HasField("error"):
            error = embedding.error
            self._dispatcher.retry(job, WorkerError.from_number(error.code, error.message, error.param))
        else:
            self._dispatcher.finish(job)
            job.take(embedding)
