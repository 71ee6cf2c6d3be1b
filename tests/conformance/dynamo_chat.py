"""Usage: dynamo_chat SOCKET LOGS BODY. In a network namespace of its own, prints Dynamo's answer."""

import asyncio
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.serving import dynamo, network
from benchmarks.serving.processes import Stack


async def pipe(connect, reader, writer):
    """A Unix socket crosses network namespaces. This joins one of its ends to TCP."""

    async def copy(source, sink):
        with closing(sink), suppress(ConnectionError):
            while data := await source.read(2**16):
                sink.write(data)

    far_reader, far_writer = await connect()
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


async def main(socket, logs, body):
    network.raise_loopback()
    await asyncio.start_server(
        partial(pipe, partial(asyncio.open_unix_connection, socket)), "127.0.0.1", 9000
    )
    with Stack(Path(logs), 8000) as stack:
        dynamo.start(stack, "127.0.0.1:9000")
        await asyncio.to_thread(stack.wait_for, "/v1/models", '"m"')
        url, headers = "http://127.0.0.1:8000/v1/chat/completions", {"Content-Type": "application/json"}
        async with aiohttp.request("POST", url, data=body, headers=headers) as response:
            print(await response.text())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
