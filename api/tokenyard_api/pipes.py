"""The messages of `Link.Connect` on a plain socket, each with its length before it.

A gRPC message passes through several threads at each end, which costs more than all the rest of a step. So
an engine server offers its sidecar a Unix socket, and a sidecar offers frontends a port with the link's
mutual TLS. There, an empty step says that the call is accepted, and one with `ended` is the last.
"""

import asyncio
import socket
import ssl
import sys
import uuid
from collections.abc import AsyncIterator
from typing import Self

from tokenyard_api.connections import ATTEMPT_TIMEOUT, MAX_MESSAGE_BYTES
from tokenyard_api.options import LINK_TLS_FILES, LINK_TLS_NAME

_LENGTH_BYTES = 4
# As for gRPC, a peer that has vanished is given up after 50 seconds.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_USER_TIMEOUT": 50_000}


def address_beside(listen: str, name: str) -> str:
    """For a socket that is no easier to reach than the gRPC server is. `@` begins an abstract one."""
    if listen.startswith("unix:"):
        return f"{listen.removeprefix('unix:')}.{name}"
    return f"@tokenyard-{name}-{uuid.uuid4().hex}" if sys.platform == "linux" else ""


def socket_path(address: str) -> str:
    return f"\0{address[1:]}" if address.startswith("@") else address


class Pipe:
    """Its methods raise `OSError` once the other end has gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def connect(cls, address: str) -> Self:
        # uvloop cannot connect to an abstract address.
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(socket_path(address))
            return cls(*await asyncio.open_unix_connection(sock=connection.dup()))

    @classmethod
    async def dial(cls, host: str, port: int, link_tls: str | None) -> Self:
        pipe = cls(*await asyncio.open_connection(host, port))
        try:
            await pipe.read()
            await pipe._secure(link_tls, server=False)
        except BaseException:
            pipe.close()
            raise
        return pipe

    async def answer(self, link_tls: str | None) -> None:
        """The greeting keeps the caller from beginning TLS before the present certificate is loaded."""
        self._writer.write(bytes(_LENGTH_BYTES))
        await self._secure(link_tls, server=True)

    async def _secure(self, folder: str | None, server: bool) -> None:
        connection = self._writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items() if sys.platform == "linux" else ():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if folder:
            authorities, certificate, key = (f"{folder}/{name}" for name in LINK_TLS_FILES)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
            context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
            context.load_verify_locations(authorities)
            context.load_cert_chain(certificate, key)
            name_wanted = None if server else LINK_TLS_NAME
            await self._writer.start_tls(
                context, server_hostname=name_wanted, ssl_handshake_timeout=ATTEMPT_TIMEOUT
            )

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
        self._writer.close()
