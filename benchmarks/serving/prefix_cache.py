"""The fake engine core's prefix cache, and its KV events."""

import time
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from itertools import count
from typing import Any

import zmq
from msgspec import msgpack

BLOCK = 16
# vLLM's hashes have 64 bits.
_HIGHEST_BIT = 2**63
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

    tokens: "array[int]"
    last: int | None = None


def _hash(parent: int | None, block: "array[int]") -> int:
    return hash((parent, block.tobytes())) % _HIGHEST_BIT + _HIGHEST_BIT


class PrefixCache:
    """It holds only the hashes of its blocks, and drops those that were used least lately."""

    def __init__(self, context: "zmq.Context[Any]", capacity: int, publishes: bool) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._batches = count()
        self._socket = context.socket(zmq.PUB)
        self._socket.sndhwm = 100_000
        endpoint = f"tcp://127.0.0.1:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"
        self.config = _CONFIG | {"endpoint": endpoint} if publishes else None

    def look_up(self, prompt: "array[int]") -> Chain:
        """What is not cached of it. As in vLLM, that is at least its last token."""
        cached, last = 0, None
        while cached + BLOCK < len(prompt):
            if (block := _hash(last, prompt[cached : cached + BLOCK])) not in self._blocks:
                break
            self._blocks.move_to_end(block)
            cached += BLOCK
            last = block
        return Chain(prompt[cached:], last)

    def store(self, chains: list[Chain]) -> None:
        events, room = [], _STEP_TOKENS
        for chain in chains:
            while blocks := min(len(chain.tokens), room) // BLOCK:
                events.append(self._store(chain, blocks))
                if not (room := room - blocks * BLOCK):
                    self._send(events)
                    events, room = [], _STEP_TOKENS
        self._send(events)

    def _send(self, events: list[dict[str, Any]]) -> None:
        excess = len(self._blocks) - self._capacity
        if evicted := [self._blocks.popitem(last=False)[0] for _ in range(excess)]:
            events.insert(0, {"type": "BlockRemoved", "block_hashes": evicted, "medium": "GPU"})
        if events and self.config:
            batch = msgpack.encode([time.time(), events, 0])
            self._socket.send_multipart([b"", next(self._batches).to_bytes(8), batch])

    def _store(self, chain: Chain, blocks: int) -> dict[str, Any]:
        parent, hashes = chain.last, []
        for start in range(0, blocks * BLOCK, BLOCK):
            chain.last = _hash(chain.last, chain.tokens[start : start + BLOCK])
            self._blocks[chain.last] = None
            hashes.append(chain.last)
        tokens = chain.tokens[: blocks * BLOCK].tolist()
        del chain.tokens[: blocks * BLOCK]
        return {
            "type": "BlockStored",
            "block_hashes": hashes,
            "parent_block_hash": parent,
            "token_ids": tokens,
            "block_size": BLOCK,
            "medium": "GPU",
            "extra_keys": [None] * blocks,
        }


def prompt_of(tensor: list[Any], buffers: list[bytes]) -> "array[int]":
    """A large array follows its message, in a frame of its own."""
    _dtype, (length,), data = tensor
    raw = buffers[data - 1] if isinstance(data, int) else data.data
    return array("I", array({2: "H", 4: "I", 8: "Q"}[len(raw) // length], bytes(raw)))
