"""256 chats of 8 turns, 64 at a time. Half of them share one of four system prompts."""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import aiohttp
import uvloop

from tests.support.frontends import Yard, light_python
from tokenyard_worker.mock.model import Model

ROUTED, ROUND_ROBIN, ONE_CACHE = SETUPS = ("Routed", "Round robin", "One cache")
WORKERS, CACHED_TOKENS, PREFILL_MICROS = 8, 65_536, 100
CHATS, AT_ONCE, TURNS = 256, 64, 8
SYSTEM, NEW, GENERATED = 1000, 400, 100
# Seconds over which the first 64 chats begin. A turn takes about 1.5.
STARTS = {"Spread over a turn": 1.5, "All at once": 0.0}


class Result(NamedTuple):
    hit_rate: float
    requests_by_worker: list[int]
    first_tokens: list[float]

    def cells(self) -> list[str]:
        busiest = max(self.requests_by_worker) / mean(self.requests_by_worker)
        times = f"{mean(self.first_tokens) * 1e3:,.0f}, {median(self.first_tokens) * 1e3:,.0f}"
        return [f"{self.hit_rate:.1%}", f"{busiest:.2f}", times]


def measure(setup: str, stagger: float) -> Result:
    # One worker stands for all eight, with their cache and their speed.
    count, size = (1, WORKERS) if setup == ONE_CACHE else (WORKERS, 1)
    flags = (f"--cache-blocks={size * CACHED_TOKENS // 16}", f"--prefill-us={PREFILL_MICROS / size}")
    with tempfile.TemporaryDirectory() as folder, Yard(Path(folder)) as yard:
        workers = [yard.mock_worker("--step-ms=10", *flags) for _ in range(count)]
        # For round robin, the client takes turns among frontends that have one worker each.
        groups = [[worker] for worker in workers] if setup == ROUND_ROBIN else [workers] * 2
        frontends = [yard.frontend(*group, python=light_python()) for group in groups]
        times = uvloop.run(
            _drive(cycle([frontend.wait_for_workers().url for frontend in frontends]), stagger)
        )
        cached, prompts = (
            sum(frontend.metric(f"tokenyard_{kind}_tokens_total") for frontend in frontends)
            for kind in ("cached", "prompt")
        )
        return Result(cached / prompts, [_requests_in(worker.output()) for worker in workers], times)


def _requests_in(log: str) -> int:
    return sum(len(json.loads(line)["request_ids"]) for line in log.splitlines() if '"request_ids"' in line)


def _chats() -> Iterator[list[bytes]]:
    """The mock's answers are known beforehand, so each turn's body is too."""
    chance, model = random.Random(0), Model()

    def text(tokens: int) -> list[int]:
        return chance.choices(range(ord("a"), ord("z")), k=tokens)

    systems = [text(SYSTEM) for _ in range(4)]
    for history in chance.choices(systems, weights=(3, 1, 1, 1), k=CHATS):
        bodies = []
        for _ in range(TURNS):
            prompt = history + text(NEW)
            bodies.append(json.dumps({"prompt": prompt, "max_tokens": GENERATED, "stream": True}).encode())
            history = prompt + model.answer(prompt, GENERATED)
        yield bodies


async def _drive(urls: Iterator[str], stagger: float) -> list[float]:
    chats, times, headers = iter(list(_chats())), [], {"Content-Type": "application/json"}

    async def client(session: aiohttp.ClientSession, delay: float) -> None:
        await asyncio.sleep(delay)
        for body in (body for chat in chats for body in chat):
            began = time.monotonic()
            async with session.post(f"{next(urls)}/v1/completions", data=body, headers=headers) as response:
                # A stream's head comes with its first token.
                times.append(time.monotonic() - began)
                if b'"finish_reason":"length"' not in (content := await response.read()):
                    raise SystemExit(f"A reply is not whole: {content[-300:]!r}")

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session, stagger * n / AT_ONCE) for n in range(AT_ONCE)))
    return times
