"""The engine's blocks, as the keys of `tokenyard_api.prefixes`. No I/O.

Events get lost: before the sidecar subscribes, and whenever it falls behind. A missed removal leaves a
block too many, until newer ones push it out. A missed store is worse, because every block that follows it
names an unknown parent, and a shared system prompt is never stored again. Such an orphan is looked for in
the latest prompts, which tell what came before it.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from zlib import crc32

from tokenyard_api import adapters, prefixes
from tokenyard_api.prefixes import STRIDE, TOKEN_BYTES
from tokenyard_api.stubs.link_pb2 import Start
from tokenyard_worker.sidecar.cache.events import BlockHash, Event

# About 60 MB.
MOST_BLOCKS = 2**18
_RECENT_PROMPTS = 32

# Whether each key has come or gone.
Changes = dict[int, bool]


# The end of a prefix: its number of tokens, above the 32 bits of its checksum. A pair takes far more memory.
Place = int
_CHECKSUMS = 2**32
# Of an orphan that no prompt explained. Its children are not looked for.
_STRAY = -1


def _root(salt: str, engine_adapter: str) -> int:
    return prefixes.root(salt, adapters.id_of(engine_adapter) or engine_adapter)


class Mirror:
    def __init__(self) -> None:
        self._capacity = MOST_BLOCKS
        # The first is the next to go.
        self._blocks: OrderedDict[BlockHash, Place] = OrderedDict()
        # The keys that end in each block, and in how many blocks each key ends.
        self._keys: dict[BlockHash, list[int]] = {}
        self._holders: dict[int, int] = {}
        self._prompts: deque[Start] = deque(maxlen=_RECENT_PROMPTS)
        self._watchers: dict[int, Changes] = {}
        # A model with several kinds of attention reports each block once for each. One is followed.
        self._group: int | None = None

    def reset(self, capacity: int) -> None:
        self._remove(list(self._blocks))
        self._capacity, self._group = min(capacity or MOST_BLOCKS, MOST_BLOCKS), None

    @contextmanager
    def watched(self) -> Iterator[Changes]:
        """All keys at first. The watcher clears what it has passed on."""
        changes = dict.fromkeys(self._holders, True)
        self._watchers[id(changes)] = changes
        try:
            yield changes
        finally:
            del self._watchers[id(changes)]

    def expect(self, start: Start) -> None:
        if self._watchers:
            self._prompts.appendleft(start)

    def apply(self, event: Event) -> None:
        if event.type == "AllBlocksCleared":
            self._remove(list(self._blocks))
        elif event.medium in (None, "GPU"):
            if event.type == "BlockStored" and self._group is None and not event.kv_cache_spec_sliding_window:
                self._group = event.group_idx or 0
            if (event.group_idx or 0) == self._group:
                self._store(event) if event.type == "BlockStored" else self._remove(event.block_hashes)

    def _store(self, event: Event) -> None:
        names, block_size = event.block_hashes, event.block_size
        if not event.token_ids or len(event.token_ids) != len(names) * block_size:
            return
        tokens, size, blocks = prefixes.packed(event.token_ids), block_size * TOKEN_BYTES, self._blocks
        depth, checksum = divmod(self._parent(event, tokens), _CHECKSUMS)
        if depth < 0:
            for name in names:
                blocks.setdefault(name, _STRAY)
        else:
            ending: dict[BlockHash, list[int]] = {}
            for last, key in zip(count(~depth % STRIDE, STRIDE), prefixes.keys(tokens, checksum, depth)):
                ending.setdefault(names[last // block_size], []).append(key)
            for name, keys in ending.items():
                self._hold(name, keys)
            for start, name in zip(count(0, size), names):
                checksum, depth = crc32(tokens[start : start + size], checksum), depth + block_size
                blocks[name] = depth * _CHECKSUMS + checksum
        if len(blocks) > self._capacity:
            self._remove(list(islice(blocks, len(blocks) - self._capacity)))

    def _parent(self, event: Event, tokens: bytes) -> Place:
        parent, engine_adapter = event.parent_block_hash, event.lora_name or ""
        if parent is None:
            return _root(event.salt, engine_adapter)
        if parent in self._blocks:
            self._blocks.move_to_end(parent)
            return self._blocks[parent]
        size = event.block_size * TOKEN_BYTES
        for start in self._prompts:
            at = (prompt := start.packed_prompt).find(tokens, size)
            if at > 0 and at % size == 0 and start.request.lora_name == engine_adapter:
                root, before = _root(start.request.kv.cache_salt, engine_adapter), prompt[:at]
                self._hold(parent, prefixes.keys(before, root))
                return self._blocks.setdefault(parent, at // TOKEN_BYTES * _CHECKSUMS + crc32(before, root))
        # The next prompt that follows this parent gets another try.
        return _STRAY

    def _hold(self, name: BlockHash, keys: list[int]) -> None:
        if self._keys.setdefault(name, keys) is keys:
            for key in keys:
                if (holders := self._holders.get(key, 0)) == 0:
                    self._announce(key, True)
                self._holders[key] = holders + 1

    def _remove(self, names: Iterable[BlockHash]) -> None:
        for name in names:
            self._blocks.pop(name, None)
            for key in self._keys.pop(name, ()):
                if (holders := self._holders.pop(key)) == 1:
                    self._announce(key, False)
                else:
                    self._holders[key] = holders - 1

    def _announce(self, key: int, held: bool) -> None:
        for changes in self._watchers.values():
            # A change that undoes another needs no message, so a slow watcher costs no more memory.
            if changes.pop(key, None) is None:
                changes[key] = held
