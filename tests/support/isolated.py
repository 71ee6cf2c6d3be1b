"""Usage, in a new network namespace: python -P isolated.py SOCKET PORT COMMAND...

Runs a command that can reach nothing but one server outside: PORT on loopback leads to the Unix socket.
"""

import asyncio
import fcntl
import socket
import struct
import sys
from contextlib import suppress

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def relay_to(connect):
    """A handler for a server, which joins each client to a new connection."""

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def relay(reader, writer):
        other_reader, other_writer = await connect()
        await asyncio.gather(copy(reader, other_writer), copy(other_reader, writer))

    return relay


async def main(path, port, *command):
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    await asyncio.start_server(relay_to(lambda: asyncio.open_unix_connection(path)), "127.0.0.1", port)
    return await (await asyncio.create_subprocess_exec(*command)).wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
