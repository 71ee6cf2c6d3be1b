"""`Link.Connect` between a sidecar and its engine server: the same messages, on a plain Unix socket.

A gRPC message passes through several threads at each end, which costs more than all the rest of a step.
Here each message only has its length before it. Closing the socket ends the call.
"""

import asyncio
import socket
import sys
import uuid
from collections.abc import AsyncIterator
from typing import Self

from tokenyard_api.connections import MAX_MESSAGE_BYTES

_LENGTH_BYTES = 4


def address_beside(listen: str, name: str) -> str:
    """For a socket that is no easier to reach than the gRPC server is. `@` begins an abstract one."""
    if listen.startswith("unix:"):
        return f"{listen.removeprefix('unix:')}.{name}"
    return f"@tokenyard-{name}-{uuid.uuid4().hex}" if sys.platform == "linux" else ""


def socket_path(address: str) -> str:
    return f"\0{address[1:]}" if address.startswith("@") else address


class Pipe:
    """Both methods raise `OSError` once the other end has gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def connect(cls, address: str) -> Self:
        # uvloop cannot connect to an abstract address.
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(socket_path(address))
            return cls(*await asyncio.open_unix_connection(sock=connection.dup()))

    async def read(self) -> bytes:
        try:
            size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            if size > MAX_MESSAGE_BYTES:
                raise ConnectionError(f"A message has {size} bytes.")
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionError("The socket was closed.") from None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            yield await self.read()

    async def write(self, message: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionError("The socket was closed.")
        self._writer.write(len(message).to_bytes(_LENGTH_BYTES) + message)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()
