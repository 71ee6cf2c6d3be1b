"""One HTTP exchange with vLLM's own handlers on a worker."""

import asyncio
from collections.abc import AsyncGenerator

from grpc import StatusCode

from tokenyard_api.errors import ApiError, WorkerError
from tokenyard_api.stubs.link_pb2 import HttpReply, HttpRequest
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.pools.job import Job
from tokenyard_frontend.workers.calls import worker_errors
from tokenyard_frontend.workers.worker import Worker


class Exchange(Job):
    """It moves to another worker until `commit`: vLLM's handlers cannot continue an answer."""

    def __init__(self, dispatcher: Dispatcher, fingerprint: str, priority: int, request: HttpRequest) -> None:
        super().__init__(fingerprint, priority)
        self._dispatcher, self._request = dispatcher, request
        self._committed = False
        # Of the last reply that had one.
        self.status = 0
        self._attempt: asyncio.Task[None] | None = None
        # None ends the reply. Its size is bounded by the model's context.
        self._parts: asyncio.Queue[HttpReply | ApiError | None] = asyncio.Queue()

    @property
    def replied(self) -> bool:
        return self._committed

    @property
    def can_move(self) -> bool:
        return not self._committed

    def commit(self) -> None:
        self._committed = True

    async def replies(self) -> AsyncGenerator[HttpReply]:
        """A reply with a status begins an attempt, and voids what came before it."""
        self._dispatcher.submit(self)
        try:
            while (part := await self._parts.get()) is not None:
                if isinstance(part, ApiError):
                    raise part
                yield part
        finally:
            self._dispatcher.finish(self)

    def start(self, worker: Worker) -> None:
        self._attempt = asyncio.create_task(self._run(worker))

    def stop(self) -> None:
        if self._attempt:
            self._attempt.cancel()
        while not self.done and self.can_move and not self._parts.empty():
            self._parts.get_nowait()

    def fail(self, error: ApiError) -> None:
        self._parts.put_nowait(error)

    async def _run(self, worker: Worker) -> None:
        try:
            with worker_errors():
                await self._relay(worker)
        except WorkerError as error:
            self._dispatcher.retry(self, error)
        else:
            self._parts.put_nowait(None)
            self._dispatcher.finish(self)

    async def _relay(self, worker: Worker) -> None:
        call, answered = worker.bulk().Forward(self._request), False
        try:
            async for part in call:
                answered, self.status = True, part.status or self.status
                self._parts.put_nowait(part)
        finally:
            call.cancel()
        if not answered:
            raise WorkerError(StatusCode.OK, "The worker ended the call without a reply.")
