"""What one request costs a frontend, beside one of a tenth of its size. Both are within the limits."""

import asyncio
import gzip
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.abuse.client import CHAT, Request, request, send
from benchmarks.abuse.frontend import Frontend
from benchmarks.abuse.loads import HELLO

# Each kind gives a request of so many tenths of the full size.
KINDS: dict[str, Callable[[int], Request]] = {
    "A body of 60 MB": lambda n: request({"prompt": "x", "unknown": "x" * n * 6_000_000}),
    "The same in gzip": lambda n: request(
        gzip.compress(json.dumps({"prompt": "x", "unknown": "x" * n * 6_000_000}).encode()),
        "Content-Encoding: gzip",
    ),
    "480,000 keys": lambda n: request(
        {"prompt": "x", "unknown": [{f"{row}.{key}": 0 for key in range(1000)} for row in range(n * 48)]}
    ),
    "16,000 messages": lambda n: request({"messages": HELLO * n * 1600, "max_tokens": 1}, path=CHAT),
    "A prompt of a million tokens": lambda n: request({"prompt": "tide " * n * 20_000, "max_tokens": 1}),
    "A 10 MB prompt, truncated": lambda n: request(
        {"prompt": "tide " * n * 200_000, "truncate_prompt_tokens": 1000}
    ),
    "1,000 choices": lambda n: request({"prompt": "x", "n": n * 100}),
    "1,000 prompts and a `session_id` of 1,000 characters": lambda n: request(
        {"prompt": ["x"] * n * 100, "session_id": "s" * n * 100}
    ),
    "1,000 prompts, each with the same 100,000 `allowed_token_ids`": lambda n: request(
        {"prompt": ["x"] * n * 100, "allowed_token_ids": [*range(100)] * 1000, "max_tokens": 1}
    ),
    "120,000 tokens with `stop`": lambda n: request(
        {"prompt": "x", "max_tokens": n * 12_000, "ignore_eos": True, "stop": "never"}
    ),
    "20 logprobs for 20,000 tokens": lambda n: request(
        {"messages": HELLO, "max_tokens": n * 2000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20},
        path=CHAT,
    ),
    "Streamed `echo` with 5 logprobs for 50,000 tokens": lambda n: request(
        {"prompt": "tide " * n * 1000, "echo": True, "logprobs": 5, "stream": True}
    ),
}
# The smaller requests take a few milliseconds, which fewer runs do not measure steadily.
_RUNS = 8


class Cost(NamedTuple):
    """Of the frontend, for one request."""

    cpu_seconds: float
    # What the request adds to the peak resident size.
    mebibytes: float


def measure(worker: Any, sent: Request) -> Cost:
    """A new frontend, so that no memory is left over from another request. CPU is the least of a few runs."""
    with Frontend([worker]) as frontend:
        frontend.wait_for_workers(1)
        _ask(frontend, request({"messages": HELLO, "max_tokens": 1}, path=CHAT))
        frontend.forget_peak()
        idle = frontend.peak_mebibytes()
        seconds = [_ask(frontend, sent)]
        added = frontend.peak_mebibytes() - idle
        seconds += [_ask(frontend, sent) for _ in range(_RUNS - 1)]
        return Cost(min(seconds), added)


def _ask(frontend: Frontend, sent: Request) -> float:
    before = frontend.cpu_seconds()
    outcome = asyncio.run(send(frontend.options.port, sent, patience=300))
    if outcome.status != 200:
        raise SystemExit(f"A request within the limits got {outcome.status}: {sent.body[:100]!r}")
    return frontend.cpu_seconds() - before
