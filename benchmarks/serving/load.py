"""Streams chats at a server, and verifies every reply. A reply that is not whole ends the benchmark."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import aiohttp

from benchmarks.serving.model import SERVED_NAME, TICK

_STAGGER = 0.002  # seconds between the starts of two streams
_TIMEOUT = 600


class Load(NamedTuple):
    streams: int
    requests: int
    prompt: int = 32
    tokens: int = 256
    reconnect: bool = False
    step_ms: int | None = None
    # A machine's speed drifts within seconds. So a short load is run more often than the others.
    repeats: int = 1


class Timing(NamedTuple):
    # Less the time for which the engine core held the request.
    first_token: float
    gaps: list[float]
    # When its first token came.
    began: float


class BadReplyError(Exception):
    pass


@dataclass
class Reply:
    sent: float
    reads: list[tuple[float, bytes]] = field(default_factory=list)

    def events(self) -> Iterator[tuple[float, bytes]]:
        """Each event's data, with the time at which it was complete."""
        pending = b""
        for at, data in self.reads:
            *lines, pending = (pending + data).split(b"\n")
            yield from ((at, line[5:].strip()) for line in lines if line.startswith(b"data:"))


def make_bodies(load: Load, words: list[str], rng: random.Random) -> list[bytes]:
    """The prompts all differ, and have Zipf word frequencies."""
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    prompts = (" ".join(rng.choices(words, cum_weights=weights, k=load.prompt)) for _ in range(load.requests))
    common = {
        "model": SERVED_NAME,
        "max_tokens": load.tokens,
        "stop": ["\nUser:"],
        "stream": True,
        "stream_options": {"include_usage": True},
    } | ({"seed": load.step_ms} if load.step_ms else {})
    return [json.dumps(common | {"messages": [{"role": "user", "content": p}]}).encode() for p in prompts]


async def drive(port: int, load: Load, bodies: list[bytes]) -> list[Reply]:
    """Replies are parsed afterwards, so that the client takes little of the machine."""
    url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    queue, replies = iter(bodies), []

    async def stream(session: aiohttp.ClientSession, delay: float) -> None:
        await asyncio.sleep(delay)
        for body in queue:
            reply = Reply(time.monotonic())
            async with session.post(url, data=body, headers=headers) as response:
                if not response.ok:
                    raise BadReplyError(f"{response.status}: {await response.text()}")
                async for data in response.content.iter_any():
                    reply.reads.append((time.monotonic(), data))
            replies.append(reply)

    connector = aiohttp.TCPConnector(limit=0, force_close=load.reconnect)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.timeout(_TIMEOUT):
        await asyncio.gather(*(stream(session, i * _STAGGER) for i in range(load.streams)))
    return replies


def verify(reply: Reply, index: dict[str, int], tokens: int) -> Timing:
    events = list(reply.events())
    _require(events and events.pop()[1] == b"[DONE]", "no [DONE]")
    text, times, reason, usage = "", [], None, None
    for at, payload in events:
        chunk = json.loads(payload)
        _require("error" not in chunk, str(chunk))
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices", ()):
            reason = choice.get("finish_reason") or reason
            if content := choice["delta"].get("content"):
                text += content
                times.append(at)
    got = [index.get(word, -1) for word in text.split()]
    _require(len(got) == tokens, f"{len(got)} of {tokens} tokens")
    _require(got == [(got[0] + i) % len(index) for i in range(tokens)], "wrong text")
    _require(reason == "length", f"finish reason {reason!r}")
    _require(usage and usage["completion_tokens"] == tokens, f"usage {usage!r}")
    return Timing(times[0] - reply.sent - got[0] * TICK, [b - a for a, b in pairwise(times)], times[0])


def verify_overlap(timings: list[Timing]) -> None:
    """A server that queues some of the streams would be measured under a smaller load."""
    first_end = min(timing.began + sum(timing.gaps) for timing in timings)
    together = sum(timing.began <= first_end for timing in timings)
    _require(together == len(timings), f"only {together} of {len(timings)} streams ran at once")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise BadReplyError(problem)
