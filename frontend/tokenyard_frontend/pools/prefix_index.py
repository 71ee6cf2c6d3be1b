"""Which workers have which prefixes cached. Every frontend hears the same from the workers, so they agree."""

import asyncio
from collections.abc import AsyncIterable, Sequence

from tokenyard_api.prefixes import STRIDE
from tokenyard_api.stubs.link_pb2 import CacheChange

# About 100 MB, for 67 million tokens. While it is full, no new prefix is learnt.
MOST_KEYS = 2**20
_SWEPT_AT_ONCE = 5000

# So many tokens of a prompt are cached at the workers whose bits are set.
Hit = tuple[int, int]


class Caches:
    def __init__(self) -> None:
        self._holders: dict[int, int] = {}
        self._taken_bits = 0
        self._sweeps: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._holders)

    def hits(self, keys: Sequence[int]) -> list[Hit]:
        """Each worker's longest, longest first. An engine drops the end of a prefix before its start."""
        hits, seen, depth = [], 0, len(keys)
        for holders in map(self._holders.get, reversed(keys)):
            if holders and (new := holders & ~seen):
                hits.append((depth * STRIDE, new))
                seen |= new
            depth -= 1
        return hits

    def join(self) -> int:
        """The lowest bit that is free."""
        bit = ~self._taken_bits & (self._taken_bits + 1)
        self._taken_bits |= bit
        return bit

    async def follow(self, bit: int, changes: AsyncIterable[CacheChange]) -> None:
        async for change in changes:
            self.apply(bit, change)

    def apply(self, bit: int, change: CacheChange) -> None:
        self._forget(bit, change.removed)
        for key in change.stored:
            if others := self._holders.get(key):
                self._holders[key] = others | bit
            elif len(self._holders) < MOST_KEYS:
                self._holders[key] = bit

    def leave(self, bit: int) -> None:
        self._sweeps.add(sweep := asyncio.create_task(self._sweep(bit)))
        sweep.add_done_callback(self._sweeps.discard)

    async def _sweep(self, bit: int) -> None:
        """In pieces, so that streams go on meanwhile."""
        keys = list(self._holders)
        for start in range(0, len(keys), _SWEPT_AT_ONCE):
            self._forget(bit, keys[start : start + _SWEPT_AT_ONCE])
            await asyncio.sleep(0)
        self._taken_bits ^= bit

    def _forget(self, bit: int, keys: Sequence[int]) -> None:
        for key in keys:
            if (holders := self._holders.get(key, 0)) == bit:
                del self._holders[key]
            elif holders & bit:
                self._holders[key] = holders ^ bit
