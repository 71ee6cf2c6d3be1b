"""Carries ports from another loopback address, and fails as a network does."""

import asyncio
import sys
from contextlib import suppress
from functools import partial

# Only Linux gives all of 127.0.0.0/8 to the loopback device.
HOST = "127.0.0.2" if sys.platform == "linux" else "::1"


class Cable:
    def __init__(self, *ports):
        self.address = f"[{HOST}]:{ports[0]}" if ":" in HOST else f"{HOST}:{ports[0]}"
        self._ports, self._open = ports, set()

    async def __aenter__(self):
        self._servers = [
            await asyncio.start_server(partial(self._connect, port), HOST, port) for port in self._ports
        ]

    async def __aexit__(self, *_):
        for server in self._servers:
            server.close()
        self.cut()

    def cut(self):
        while self._open:
            self._open.pop().transport.abort()

    def go_silent(self):
        """The connections that are open stay so, and carry nothing more."""
        for end in self._open:
            if not end.is_closing():
                end.transport.pause_reading()

    async def _connect(self, port, reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            self._open |= {writer, far_writer}
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))
        writer.close()

    async def _carry(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()
