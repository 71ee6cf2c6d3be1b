"""The ordinary streams. They have a process of their own, so that the other clients cannot delay them."""

import asyncio
import json
from contextlib import suppress
from itertools import pairwise
from threading import Event
from time import monotonic
from typing import NamedTuple

import uvloop

from benchmarks.abuse.client import request
from tokenyard_worker.mock.model import Model

STREAMS = 64
MODEL = "ordinary"


class Stream(NamedTuple):
    """What one stream got."""

    # When each read ended, and the seconds since the one before.
    gaps: list[tuple[float, float]]
    # Empty if it was still running at the end, and its text was right.
    fault: str


def run(port: int, stop: Event) -> list[Stream]:
    return uvloop.run(_run(port, stop))


async def _run(port: int, stop: Event) -> list[Stream]:
    reads: list[list[tuple[float, bytes]]] = [[] for _ in range(STREAMS)]
    tasks = [asyncio.create_task(_read(port, number, reads[number])) for number in range(STREAMS)]
    await asyncio.to_thread(stop.wait)
    stopped = monotonic()
    ended = [task.done() for task in tasks]
    for task in tasks:
        task.cancel()
    streams = []
    for number, got in enumerate(reads):
        times = [at for at, _ in got] + [stopped]
        fault = "it ended" if ended[number] else _check(number, b"".join(data for _, data in got))
        streams.append(Stream([(after, after - before) for before, after in pairwise(times)], fault))
    return streams


async def _read(port: int, number: int, reads: list[tuple[float, bytes]]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    endless = {"model": MODEL, "stream": True, "ignore_eos": True, "max_tokens": 100_000}
    # With their ids, the tokens within a character get events too, so that a calm gap is one step.
    sent = request({"prompt": f"Stream {number}", "return_token_ids": True, **endless})
    writer.write(sent.head + sent.body)
    with suppress(OSError):
        while data := await reader.read(2**16):
            reads.append((monotonic(), data))


def _check(number: int, reply: bytes) -> str:
    events = [json.loads(line[6:]) for line in reply.split(b"\n")[:-1] if line.startswith(b"data: {")]
    if not events or any("error" in event for event in events):
        return f"it got {reply[-300:]!r}"
    text = "".join(event["choices"][0]["text"] for event in events)
    return "" if Model().expected_text(f"Stream {number}", len(text) + 8).startswith(text) else "wrong text"
