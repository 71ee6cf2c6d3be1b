"""Opens the call that carries tokens: on the worker's pipe, or over gRPC if that cannot be reached."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Protocol

import grpc

from tokenyard_api.errors import WorkerError
from tokenyard_api.pipes import Pipe
from tokenyard_api.stubs.link_pb2 import Commands, Step
from tokenyard_api.stubs.link_pb2_grpc import LinkStub

log = logging.getLogger(__name__)

# A firewall that does not know the port drops what is sent to it.
_DIAL_SECONDS = 3


class Connection(Protocol):
    def __aiter__(self) -> AsyncIterator[Step]: ...

    async def write(self, commands: Commands, /) -> None: ...

    def cancel(self) -> object: ...


class _Piped:
    def __init__(self, pipe: Pipe) -> None:
        self._pipe, self.cancel = pipe, pipe.close

    async def read(self) -> Step:
        try:
            step = Step.FromString(await self._pipe.read())
        except OSError as error:
            raise WorkerError(grpc.StatusCode.UNAVAILABLE, f"The link broke: {error}") from None
        if step.HasField("ended"):
            raise WorkerError.from_number(step.ended.code, step.ended.message)
        return step

    __anext__ = read

    def __aiter__(self) -> AsyncIterator[Step]:
        return self

    async def write(self, commands: Commands) -> None:
        with suppress(OSError):
            await self._pipe.write(commands.SerializeToString())


async def connect(address: str, pipe_port: int, link_tls: str | None, link: LinkStub) -> Connection:
    """Returns once the worker has accepted."""
    if pipe_port and (pipe := await _dial(address.rpartition(":")[0].strip("[]"), pipe_port, link_tls)):
        piped = _Piped(pipe)
        try:
            await piped.read()
        except BaseException:
            pipe.close()
            raise
        return piped
    call: grpc.aio.StreamStreamCall[Commands, Step] = link.Connect()
    await call.initial_metadata()
    if call.done():
        raise WorkerError(await call.code(), await call.details())
    return call


async def _dial(host: str, port: int, link_tls: str | None) -> Pipe | None:
    try:
        async with asyncio.timeout(_DIAL_SECONDS):
            return await Pipe.dial(host, port, link_tls)
    except OSError as error:
        cause = str(error) or "no answer"
        log.warning(
            "Tokens go over gRPC, which costs more", extra={"host": host, "port": port, "cause": cause}
        )
        return None
