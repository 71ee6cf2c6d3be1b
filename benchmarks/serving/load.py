"""Streams chats at a server, and verifies every reply. A reply that is not whole ends the benchmark."""

import asyncio
import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, cycle, pairwise
from statistics import median
from typing import Any, NamedTuple

import aiohttp

from benchmarks.serving.dialects import CHAT, Conversation, Dialect, Json, Turn
from benchmarks.serving.model import ARGUMENT, CALLED_TOOL, STEP_MS, TICK, Script

_STAGGER = 0.002  # seconds between the starts of two streams
_TIMEOUT = 600
TOOLS = 12
# In words. With the template's own tokens, a turn has TURN_TOKENS.
_TURN = (100, 30, 50, 775)
TURN_TOKENS = 1000
_TOOL_TOKENS = 200


class Load(NamedTuple):
    streams: int
    requests: int
    prompt: int = 32
    tokens: int = 256
    reconnect: bool = False
    step_ms: int | None = None
    # A machine's speed drifts within seconds. So a short load is run more often than the others.
    repeats: int = 1
    dialect: Dialect = CHAT
    # Whether the requests are the turns of one chat, which has `prompt` tokens before the first.
    grows: bool = False


class Timing(NamedTuple):
    # Less the time for which the engine core held the request.
    first_token: float
    gaps: list[float]
    # When its first token came.
    began: float
    prompt_tokens: int = 0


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


def make_bodies(load: Load, script: Script, rng: random.Random) -> list[bytes]:
    """The prompts all differ, and have Zipf word frequencies. A chat that grows begins one turn earlier."""
    weights = list(accumulate(1 / rank for rank in range(1, len(script.words) + 1)))

    def words(count: int) -> str:
        return " ".join(rng.choices(script.words, cum_weights=weights, k=count))

    common = Conversation("")
    if script.is_agent:
        tools = tuple(_tool(number, words(40), [words(12) for _ in range(4)]) for number in range(TOOLS))
        common = Conversation("", words(100), tools)
    if load.grows:
        before = (load.prompt - TOOLS * _TOOL_TOKENS) // TURN_TOKENS
        turns = tuple(Turn(*map(words, _TURN)) for _ in range(before + load.requests))
        common = common._replace(question=words(400))
        chats = [common._replace(turns=turns[:count]) for count in range(before, len(turns) + 1)]
    else:
        chats = [common._replace(question=words(load.prompt)) for _ in range(load.requests)]
    pace = {"seed": load.step_ms} if load.step_ms else {}
    return [json.dumps(load.dialect.body(chat, load.tokens) | pace).encode() for chat in chats]


def _tool(number: int, description: str, hints: list[str]) -> Json:
    types = {ARGUMENT: "string", "path": "string", "limit": "integer", "force": "boolean"}
    properties = {
        name: {"type": kind, "description": hint}
        for (name, kind), hint in zip(types.items(), hints, strict=True)
    }
    parameters = {"type": "object", "properties": properties, "required": [ARGUMENT]}
    return {"name": f"tool_{number}", "description": description, "parameters": parameters}


async def drive(ports: Sequence[int], load: Load, bodies: list[bytes]) -> list[Reply]:
    """Replies are parsed afterwards, so that the client takes little of the machine."""
    urls = cycle(f"http://127.0.0.1:{port}{load.dialect.path}" for port in ports)
    headers = {"Content-Type": "application/json"}
    queue, replies = iter(bodies), []

    async def stream(session: aiohttp.ClientSession, delay: float) -> None:
        await asyncio.sleep(delay)
        for body in queue:
            reply = Reply(time.monotonic())
            async with session.post(next(urls), data=body, headers=headers) as response:
                if not response.ok:
                    raise BadReplyError(f"{response.status}: {await response.text()}")
                async for data in response.content.iter_any():
                    reply.reads.append((time.monotonic(), data))
            replies.append(reply)

    connector = aiohttp.TCPConnector(limit=0, force_close=load.reconnect)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.timeout(_TIMEOUT):
        await asyncio.gather(*(stream(session, i * _STAGGER) for i in range(load.streams)))
    return replies


def verify(reply: Reply, script: Script, load: Load) -> Timing:
    events = list(reply.events())
    _require(events and re.search(load.dialect.last, events[-1][1].decode()), "no last event")
    got: defaultdict[str, list[Any]] = defaultdict(list)
    times = []
    for at, payload in events:
        event = {} if payload == b"[DONE]" else json.loads(payload)
        _require("error" not in event, str(event))
        for kind, value in load.dialect.read(event):
            if value:
                got[kind].append(value)
                times += [at] if kind in ("reasoning", "text") else []
    calls = script.calls(load.tokens)
    _require(got["name"] == [CALLED_TOOL] * calls, f"calls of {got['name']}")
    texts = (
        "".join(got["reasoning"]),
        "".join(got["text"]),
        _argument("".join(got["arguments"])) if calls else "",
    )
    counts = tuple(len(text.split()) for text in texts)
    _require(counts == script.parts(load.tokens), f"{counts} of {script.parts(load.tokens)} words")
    words = [script.index.get(word, -1) for text in texts for word in text.split()]
    _require(words == [(words[0] + i) % len(script.index) for i in range(len(words))], "wrong text")
    _require(got["finish"] == ["tool_calls" if calls else "length"], f"finish reason {got['finish']}")
    _require(got["output_tokens"][-1:] == [load.tokens], f"usage {got['output_tokens']}")
    gaps = [b - a for a, b in pairwise(times)]
    return Timing(
        times[0] - reply.sent - words[0] * TICK, gaps, times[0], max(got["prompt_tokens"], default=0)
    )


def _argument(arguments: str) -> str:
    try:
        return str(json.loads(arguments)[ARGUMENT])
    except (ValueError, LookupError):
        raise BadReplyError(f"the arguments {arguments!r}") from None


def verify_growth(timings: list[Timing], load: Load) -> None:
    """A server that left out the tools or the reasoning would be measured on shorter prompts."""
    for turn, timing in enumerate(timings, 1):
        wanted = load.prompt + turn * TURN_TOKENS
        _require(
            abs(timing.prompt_tokens - wanted) < wanted / 40,
            f"{timing.prompt_tokens} of {wanted} prompt tokens",
        )


def verify_pace(timings: list[Timing]) -> None:
    """Text that is held back and sent in batches costs less, and comes with no gaps within a batch."""
    if gaps := [gap for timing in timings for gap in timing.gaps]:
        _require(STEP_MS / 2 < median(gaps) * 1e3 < STEP_MS * 3 / 2, "text does not come with each step")


def verify_overlap(timings: list[Timing]) -> None:
    """A server that queues some of the streams would be measured under a smaller load."""
    first_end = min(timing.began + sum(timing.gaps) for timing in timings)
    together = sum(timing.began <= first_end for timing in timings)
    _require(together == len(timings), f"only {together} of {len(timings)} streams ran at once")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise BadReplyError(problem)
