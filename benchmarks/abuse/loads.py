"""The abusive loads. Each client repeats its request until the time is up."""

import asyncio
import gzip
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from benchmarks.abuse.client import CHAT, Outcome, Request, request, send

MIB = 2**20
HELLO = [{"role": "user", "content": "Hello"}]


class Load(NamedTuple):
    """So many clients that all send one request."""

    clients: int
    request: Request
    # Seconds between the head and the body, before a hang-up, and between two requests.
    pause: float = 0
    patience: float = 10
    rest: float = 1
    reads: bool = True
    # When it begins. Those that need a worker go first, before the others have filled the queue.
    start: float = 4


def make_loads() -> dict[str, Load]:
    largest = b'{"prompt": "x", "unknown": "%b"}' % (b"x" * (60 * MIB - 100))
    keys = b'{"prompt": "x", %b}' % b",".join(b'"%x":0' % number for number in range(5_000_000))
    huge = {"prompt": "tide " * 2_000_000}
    scored = {"messages": HELLO, "n": 128, "max_tokens": 1000, "logprobs": True, "top_logprobs": 20}
    choices = {"prompt": "x", "n": 1024, "max_tokens": 50}
    return {
        "gzip bodies that expand to 60 MiB": Load(
            64, request(gzip.compress(largest), "Content-Encoding: gzip")
        ),
        "Plain bodies of 60 MiB": Load(8, request(largest)),
        "1,024 prompts and a 4 MiB `session_id`": Load(
            1, request({"prompt": ["x"] * 1024, "session_id": "s" * 4 * MIB}), patience=3
        ),
        "A 10 MB prompt": Load(1, request(huge)),
        "The same, truncated": Load(1, request(huge | {"truncate_prompt_tokens": 1000})),
        "A body of 5 million keys": Load(1, request(keys)),
        "Streamed `echo` with `logprobs`": Load(
            1, request({"prompt": "tide " * 2000, "echo": True, "logprobs": 5, "stream": True})
        ),
        "`n: 1024`": Load(1, request(choices)),
        "Heads without bodies": Load(1400, request(largest), pause=3600, patience=3600),
        "Heads, and later their bodies with `n: 1024`": Load(100, request(choices), pause=5),
        "Replies of 48 MB that nobody reads": Load(
            18,
            request({"prompt": "x" * 2000, "echo": True, "logprobs": 5, "n": 80, "max_tokens": 1}),
            patience=30,
            reads=False,
            start=0,
        ),
        "Streams that nobody reads": Load(
            4,
            request({"prompt": "x", "stream": True, "max_tokens": 10**5, "request_id": "i" * 10_000}),
            patience=30,
            reads=False,
            start=0,
        ),
        "A flood of 30 KB prompts": Load(200, request({"prompt": "tide " * 6000, "max_tokens": 1}), rest=0.2),
        "`n: 128` with 20 logprobs for 1,000 tokens": Load(1, request(scored, path=CHAT)),
        "40,000 tokens with `stop`, unstreamed": Load(
            1,
            request({"prompt": "x", "max_tokens": 40_000, "ignore_eos": True, "stop": "never"}),
            patience=60,
            start=0,
        ),
    }


async def run(port: int, loads: dict[str, Load], seconds: float) -> dict[str, list[Outcome]]:
    outcomes = defaultdict[str, list[Outcome]](list)

    async def client(name: str, load: Load, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            sending = send(port, load.request, patience=load.patience, pause=load.pause, reads=load.reads)
            outcomes[name].append(await sending)
            await asyncio.sleep(load.rest)

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as clients:
            for name, load in loads.items():
                for number in range(load.clients):
                    clients.create_task(client(name, load, load.start + number / load.clients))
    return {name: outcomes[name] for name in loads}
