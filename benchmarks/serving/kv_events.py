"""The KV events of an engine whose cache is full, and never has a hit."""

import time
from array import array
from collections import deque
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import zmq
from msgspec import msgpack

BLOCK = 16
# vLLM's hashes have 64 bits.
_FIRST_HASH = 2**63
# vLLM's default on an H100. It computes a longer prompt in several steps, each with a message of its own.
_STEP_TOKENS = 8192
# `vllm-rs` needs every field.
_CONFIG = {
    "enable_kv_cache_events": True,
    "publisher": "zmq",
    "replay_endpoint": None,
    "buffer_steps": 10_000,
    "hwm": 100_000,
    "max_queue_size": 100_000,
    "topic": "",
}


@dataclass(slots=True)
class Chain:
    """One request's tokens that are in no block yet, and its last block."""

    tokens: list[int] = field(default_factory=list)
    last: int | None = None


class Publisher:
    def __init__(self, context: "zmq.Context[Any]", capacity: int) -> None:
        self._socket = context.socket(zmq.PUB)
        self._socket.sndhwm = 100_000
        endpoint = f"tcp://127.0.0.1:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"
        self.config = _CONFIG | {"endpoint": endpoint}
        self._capacity, self._blocks = capacity, deque[int]()
        self._hashes, self._batches = count(_FIRST_HASH), count()

    def publish(self, chains: list[Chain]) -> None:
        events, room = [], _STEP_TOKENS
        for chain in chains:
            while blocks := min(len(chain.tokens), room) // BLOCK:
                events.append(self._store(chain, blocks))
                if not (room := room - blocks * BLOCK):
                    self._send(events)
                    events, room = [], _STEP_TOKENS
        self._send(events)

    def _send(self, events: list[dict[str, Any]]) -> None:
        if evicted := [self._blocks.popleft() for _ in range(len(self._blocks) - self._capacity)]:
            events.insert(0, {"type": "BlockRemoved", "block_hashes": evicted, "medium": "GPU"})
        if events:
            batch = msgpack.encode([time.time(), events, 0])
            self._socket.send_multipart([b"", next(self._batches).to_bytes(8), batch])

    def _store(self, chain: Chain, blocks: int) -> dict[str, Any]:
        hashes = list(islice(self._hashes, blocks))
        self._blocks += hashes
        event = {
            "type": "BlockStored",
            "block_hashes": hashes,
            "parent_block_hash": chain.last,
            "token_ids": chain.tokens[: len(hashes) * BLOCK],
            "block_size": BLOCK,
            "medium": "GPU",
            "extra_keys": [None] * len(hashes),
        }
        chain.tokens, chain.last = chain.tokens[len(hashes) * BLOCK :], hashes[-1]
        return event


def prompt_of(tensor: list[Any], buffers: list[bytes]) -> Chain:
    """A large array follows its message, in a frame of its own."""
    _dtype, (length,), data = tensor
    raw = buffers[data - 1] if isinstance(data, int) else data.data
    return Chain(array({2: "H", 4: "I", 8: "Q"}[len(raw) // length], bytes(raw)).tolist())
