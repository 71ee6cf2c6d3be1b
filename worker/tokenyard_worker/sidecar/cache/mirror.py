"""The engine's blocks, as the keys of `tokenyard_api.prefixes`. No I/O.

Events get lost: before the sidecar subscribes, and whenever it falls behind. A missed removal leaves a
block too many, until newer ones push it out. A missed store is worse, because every block that follows it
names an unknown parent, and a shared system prompt is never stored again. Such an orphan is looked for in
the latest prompts, which tell what came before it.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

from tokenyard_api import adapters, prefixes
from tokenyard_api.prefixes import TOKEN_BYTES
from tokenyard_api.stubs.inference_pb2 import GenerateRequest
from tokenyard_worker.sidecar.cache.events import BlockHash, Event

# About 60 MB.
MOST_BLOCKS = 2**18
_RECENT_PROMPTS = 32

# Whether each key has come or gone.
Changes = dict[int, bool]


class Block(NamedTuple):
    """With all that comes before it."""

    checksum: int
    depth: int
    # Those that end in it, or else the last before it.
    keys: tuple[int, ...]

    def followed_by(self, tokens: bytes) -> "Block":
        keys = tuple(prefixes.keys(tokens, self.checksum, self.depth)) or self.keys[-1:]
        return Block(crc32(tokens, self.checksum), self.depth + len(tokens) // TOKEN_BYTES, keys)


# An orphan that no prompt explained. Its children are not looked for.
_STRAY = Block(0, -1, ())


def _root(salt: str, engine_adapter: str) -> Block:
    return Block(prefixes.root(salt, adapters.id_of(engine_adapter) or engine_adapter), 0, ())


class _Prompt:
    def __init__(self, request: GenerateRequest) -> None:
        self.request = request

    @cached_property
    def tokens(self) -> bytes:
        return prefixes.packed(self.request.token_ids.ids)


class Mirror:
    def __init__(self) -> None:
        self._capacity = MOST_BLOCKS
        # The first is the next to go.
        self._blocks: OrderedDict[BlockHash, Block] = OrderedDict()
        self._holders: Counter[int] = Counter()
        self._prompts: deque[_Prompt] = deque(maxlen=_RECENT_PROMPTS)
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

    def expect(self, request: GenerateRequest) -> None:
        if self._watchers:
            self._prompts.appendleft(_Prompt(request))

    def apply(self, event: Event) -> None:
        if event.type == "AllBlocksCleared":
            self._remove(list(self._blocks))
        elif event.medium in (None, "GPU"):
            if event.type == "BlockStored" and self._group is None and not event.kv_cache_spec_sliding_window:
                self._group = event.group_idx or 0
            if (event.group_idx or 0) == self._group:
                self._store(event) if event.type == "BlockStored" else self._remove(event.block_hashes)

    def _store(self, event: Event) -> None:
        if not event.token_ids or len(event.token_ids) != len(event.block_hashes) * event.block_size:
            return
        tokens, size = prefixes.packed(event.token_ids), event.block_size * TOKEN_BYTES
        if (parent := event.parent_block_hash) is None:
            block = _root(event.salt, event.lora_name or "")
        elif parent in self._blocks:
            block = self._blocks[parent]
            self._blocks.move_to_end(parent)
        else:
            block = self._find_parent(tokens, size, event.lora_name or "")
            # The next prompt that follows an unexplained parent gets another try.
            if block is not _STRAY:
                self._add(parent, block)
        for start, name in zip(range(0, len(tokens), size), event.block_hashes, strict=True):
            block = block if block is _STRAY else block.followed_by(tokens[start : start + size])
            self._add(name, block)
        while len(self._blocks) > self._capacity:
            self._remove([next(iter(self._blocks))])

    def _find_parent(self, tokens: bytes, size: int, engine_adapter: str) -> Block:
        for prompt in self._prompts:
            at = prompt.tokens.find(tokens, size)
            if at > 0 and at % size == 0 and prompt.request.lora_name == engine_adapter:
                return _root(prompt.request.kv.cache_salt, engine_adapter).followed_by(prompt.tokens[:at])
        return _STRAY

    def _add(self, name: BlockHash, block: Block) -> None:
        known = self._blocks.get(name, _STRAY)
        self._blocks[name] = block if known is _STRAY else known
        for key in block.keys if known is _STRAY else ():
            self._holders[key] += 1
            if self._holders[key] == 1:
                self._announce(key, True)

    def _remove(self, names: Iterable[BlockHash]) -> None:
        for name in names:
            for key in self._blocks.pop(name, _STRAY).keys:
                self._holders[key] -= 1
                if not self._holders[key]:
                    self._holders.pop(key)
                    self._announce(key, False)

    def _announce(self, key: int, held: bool) -> None:
        for changes in self._watchers.values():
            # A change that undoes another needs no message, so a slow watcher costs no more memory.
            if changes.pop(key, None) is None:
                changes[key] = held
