"""The long-lived call that carries all of this frontend's sequences on one worker.

Each engine step is one message. Its tokens go straight from here to the clients' sockets, with no task
or queue in between: this loop is the frontend's hot path.
"""

import asyncio
import logging
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING

import grpc

from tokenyard_api.errors import ApiError, WorkerError
from tokenyard_api.stubs.link_pb2 import Commands, Output, Step
from tokenyard_frontend import metrics
from tokenyard_frontend.workers.connect import Connection

if TYPE_CHECKING:
    from tokenyard_frontend.execution.generate import Sequence

log = logging.getLogger(__name__)

# Starts share a message up to this size, and a larger one has its own.
_BATCH_BYTES = 2**20


class Link:
    def __init__(self, call: Connection) -> None:
        self._call = call
        self._sequences: dict[int, Sequence] = {}
        self._numbers = count()
        self._unsent: dict[int, Sequence] = {}
        self._aborts: list[int] = []
        self._has_commands = asyncio.Event()
        self._last_step = 0.0

    def open(self, sequence: "Sequence") -> int:
        stream = next(self._numbers) % 2**32
        self._sequences[stream] = self._unsent[stream] = sequence
        self._has_commands.set()
        return stream

    def close(self, stream: int) -> None:
        """Aborts the stream, unless the worker has ended it or never heard of it."""
        if self._sequences.pop(stream, None) and not self._unsent.pop(stream, None):
            self._aborts.append(stream)
            self._has_commands.set()

    async def run(self) -> None:
        """Returns or raises when the call ends."""
        sender = asyncio.create_task(self._send())
        try:
            async for step in self._call:
                self._deliver(step)
        finally:
            sender.cancel()
            self._call.cancel()

    async def _send(self) -> None:
        # The reader learns why a call ended.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while await self._has_commands.wait():
                await self._call.write(self._take_commands())

    def _take_commands(self) -> Commands:
        commands, size = Commands(aborts=self._aborts), 0
        self._aborts.clear()
        while self._unsent:
            stream, sequence = next(iter(self._unsent.items()))
            size += sequence.size
            if size > _BATCH_BYTES and commands.starts:
                return commands
            start = commands.starts.add()
            self._unsent.pop(stream).describe(start)
            start.stream = stream
        self._has_commands.clear()
        return commands

    def _deliver(self, step: Step) -> None:
        now, before, in_step = monotonic(), self._last_step, 0
        find = self._sequences.get
        for stream in step.cached:
            if sequence := find(stream):
                sequence.count_cached(step.cached[stream])
        for stream, token in zip(step.streams, step.tokens, strict=True):
            if (sequence := find(stream)) is None:
                continue
            if sequence.heard == before:
                in_step += 1
                sequence.heard = now
            else:
                _note_gap(sequence, now)
            sequence.tokens.append(token)
            try:
                sequence.take_token(token)
            except Exception:
                _give_up(sequence)
        metrics.TOKEN_GAP.observe(now - before, in_step)
        self._last_step = now
        for output in step.outputs:
            self._deliver_output(output, now)

    def _deliver_output(self, output: Output, now: float) -> None:
        failed = output.HasField("error")
        ended = failed or output.response.outputs.HasField("finish_info")
        sequence = self._sequences.pop(output.stream, None) if ended else self._sequences.get(output.stream)
        if sequence is None:
            return
        try:
            if failed:
                error = output.error
                sequence.take_error(WorkerError.from_number(error.code, error.message, error.param))
            else:
                _note_gap(sequence, now)
                sequence.receive(output)
        except Exception:
            _give_up(sequence)


def _note_gap(sequence: "Sequence", now: float) -> None:
    if sequence.heard > 0:
        metrics.TOKEN_GAP.observe(now - sequence.heard)
    sequence.heard = now
    if sequence.backlog:
        sequence.prompt_is_computed()


def _give_up(sequence: "Sequence") -> None:
    """One request's trouble must not end the link for the others."""
    log.exception("Could not handle a worker's output")
    sequence.fail(ApiError(500, "The frontend could not handle the engine's output."))
