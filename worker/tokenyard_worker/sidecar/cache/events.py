"""vLLM's KV events, with only the fields that are needed."""

from typing import Any

import msgspec

BlockHash = int | bytes


class Event(msgspec.Struct, gc=False):
    # "BlockStored", "BlockRemoved" or "AllBlocksCleared".
    type: str
    block_hashes: list[BlockHash] = []
    parent_block_hash: BlockHash | None = None
    token_ids: list[int] = []
    block_size: int = 0
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_sliding_window: int | None = None

    @property
    def salt(self) -> str:
        """A prompt's first block names it, after the adapter and among pairs for images."""
        first = (self.extra_keys or [None])[0] or []
        return next((key for key in first[bool(self.lora_name) :] if isinstance(key, str)), "")


class Batch(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: list[Event]


decode_batch = msgspec.msgpack.Decoder(Batch).decode
