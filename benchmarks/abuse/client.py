"""Requests as bytes on a socket: an HTTP library would cost more than the frontend does."""

import asyncio
import json
import socket
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

KEY = "key-0"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_WRITE_BYTES = 2**18


class Request(NamedTuple):
    """A request, ready to send."""

    head: bytes
    body: bytes


class Outcome(NamedTuple):
    """What became of a request. The status is 0 if no reply came."""

    status: int
    # From the last byte that was sent to the reply's first.
    seconds: float


def request(body: object, *headers: str, path: str = TEXT) -> Request:
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", "Host: x", "Content-Type: application/json", f"X-Api-Key: {KEY}"]
    lines += [*headers, "Connection: close", f"Content-Length: {len(content)}", "", ""]
    return Request("\r\n".join(lines).encode(), content)


async def connect(port: int) -> socket.socket:
    connection = socket.socket()
    connection.setblocking(False)
    await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", port))
    return connection


async def send(port: int, sent: Request, *, patience: float, pause: float = 0, reads: bool = True) -> Outcome:
    """Waits `pause` seconds between the head and the body, and hangs up after `patience` seconds."""
    loop, outcome = asyncio.get_running_loop(), Outcome(0, 0)
    last_byte = monotonic()

    async def write() -> None:
        nonlocal last_byte
        with suppress(OSError):
            await loop.sock_sendall(connection, sent.head)
            await asyncio.sleep(pause)
            for start in range(0, len(sent.body), _WRITE_BYTES):
                await loop.sock_sendall(connection, memoryview(sent.body)[start : start + _WRITE_BYTES])
                last_byte = monotonic()

    with await connect(port) as connection:
        writer = asyncio.create_task(write())
        with suppress(OSError):
            async with asyncio.timeout(patience):
                if first := await loop.sock_recv(connection, 100):
                    outcome = Outcome(int(first.split()[1]), monotonic() - last_byte)
                if outcome.status == 200 and not reads:
                    await asyncio.Future()
                while outcome.status == 200 and await loop.sock_recv(connection, 2**20):
                    pass
        writer.cancel()
        await asyncio.wait([writer])
    return outcome
