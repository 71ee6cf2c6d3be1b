"""The memory of a frontend and its sidecars over many requests, with hang-ups and restarts of the engines."""

import argparse
import asyncio
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.serving.report import table
from tests.support.engines import launch_mock
from tests.support.frontends import Yard, light_python

CLIENTS, ROUNDS, HANG_UP_EVERY = 128, 10, 50
_HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
_HEAD += b"Content-Length: %d\r\n\r\n"


async def client(port: int, numbers: Iterator[int]) -> None:
    """An HTTP library would cost as much as the frontend does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for number in numbers:
        hangs_up = number % HANG_UP_EVERY == 0
        # Each prompt is a new prefix for the routing index.
        body = json.dumps({"prompt": f"{number:<64}.", "stream": True, "max_tokens": 200 if hangs_up else 2})
        writer.write(_HEAD % len(body) + body.encode())
        if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"A request failed: {await reader.read(1000)!r}")
        if hangs_up:
            writer.close()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
        elif b'"finish_reason":"length"' not in (reply := await reader.readuntil(b"\r\n0\r\n\r\n")):
            raise SystemExit(f"A reply is not whole: {reply!r}")
    writer.close()


async def one_round(yard: Any, port: int, worker: Any, numbers: Iterator[int]) -> None:
    clients = asyncio.gather(*(client(port, numbers) for _ in range(CLIENTS)))
    await asyncio.sleep(0.5)
    worker.engine.kill()
    worker.engine = yard.enter_context(launch_mock(yard.folder, listen=worker.engine.address))
    await clients


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("requests", type=int, nargs="?", default=1_000_000)
    size, rows = parser.parse_args().requests // ROUNDS, []
    with tempfile.TemporaryDirectory() as folder, Yard(Path(folder)) as yard:
        workers = [yard.mock_worker() for _ in range(2)]
        frontend = yard.frontend(*workers, python=light_python())
        for done in range(ROUNDS):
            port, numbers = frontend.wait_for_workers().options.port, range(done * size, (done + 1) * size)
            uvloop.run(one_round(yard, port, workers[done % 2], iter(numbers)))
            sizes = [psutil.Process(p.popen.pid).memory_info().rss / 2**20 for p in (frontend, *workers)]
            rows.append([f"{numbers.stop:,}", *(f"{mebibytes:.1f}" for mebibytes in sizes)])
    print(table(["Requests", "Frontend, MiB", "Sidecar", "Other sidecar"], rows))
