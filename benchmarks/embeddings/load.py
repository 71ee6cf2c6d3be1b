"""Sends embedding requests, one text in each, and checks the replies against those of `vllm serve`."""

import asyncio
import json
import random
import time
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.serving.model import SERVED_NAME
from benchmarks.serving.processes import Stack

_TOLERANCE = 1e-5
_TIMEOUT = 1800


class Run(NamedTuple):
    seconds: float
    # By role.
    cpu_seconds: dict[str, float]
    replies: list[bytes]


def make_bodies(model: Path, count: int, tokens: int, seed: str) -> list[bytes]:
    """Each word is one token of a WordPiece vocabulary, which adds two more. Their frequencies are Zipf's."""
    vocabulary = (model / "vocab.txt").read_text(encoding="utf-8").split()
    words = [word for word in vocabulary if len(word) > 1 and word.isascii() and word.isalpha()]
    weights, chooser = list(accumulate(1 / rank for rank in range(1, len(words) + 1))), random.Random(seed)
    texts = (" ".join(chooser.choices(words, cum_weights=weights, k=tokens - 2)) for _ in range(count))
    return [json.dumps({"model": SERVED_NAME, "input": text}).encode() for text in texts]


def run_load(stack: Stack, bodies: list[bytes], concurrency: int) -> Run:
    before, began = stack.cpu_seconds(), time.monotonic()
    replies = uvloop.run(_drive(stack.port, bodies, concurrency))
    spent = {role: seconds - before[role] for role, seconds in stack.cpu_seconds().items()}
    return Run(time.monotonic() - began, spent, replies)


async def _drive(port: int, bodies: list[bytes], concurrency: int) -> list[bytes]:
    url, headers = f"http://127.0.0.1:{port}/v1/embeddings", {"Content-Type": "application/json"}
    unsent, replies = enumerate(bodies), [b""] * len(bodies)

    async def client(session: aiohttp.ClientSession) -> None:
        for index, body in unsent:
            async with session.post(url, data=body, headers=headers) as response:
                replies[index] = await response.read()

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=_TIMEOUT)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        await asyncio.gather(*(client(session) for _ in range(concurrency)))
    return replies


def verify(replies: list[bytes], references: list[bytes], tokens: int) -> None:
    for reply, reference in zip(replies, references, strict=True):
        pairs = zip(_vector(reply, tokens), _vector(reference, tokens), strict=True)
        if any(abs(ours - theirs) > _TOLERANCE for ours, theirs in pairs):
            raise SystemExit(f"A vector is not that of vllm serve: {reply[:300]!r}")


def _vector(reply: bytes, tokens: int) -> list[float]:
    answer = json.loads(reply)
    if answer.get("usage", {}).get("prompt_tokens") != tokens:
        raise SystemExit(f"A reply is not for {tokens} tokens: {reply[-300:]!r}")
    return list(answer["data"][0]["embedding"])
