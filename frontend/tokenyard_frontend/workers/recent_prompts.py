"""A guess at what a worker has cached of prompts that only its engine can tokenize."""

from collections import OrderedDict

# Roughly, in text.
TOKEN_BYTES = 4
_CHUNK_TOKENS = 64
# Less than a GPU's cache holds. A wrong guess costs the worker a prefill, and changes no answer.
_REMEMBERED_TOKENS = 2**18


class PrefixHashes:
    """A prompt's text, as a hash for each chunk together with those before it."""

    def __init__(self, prompt: bytes, salt: str) -> None:
        self.tokens = len(prompt) // TOKEN_BYTES
        self.hashes: list[int] = []
        size = _CHUNK_TOKENS * TOKEN_BYTES
        last = hash(salt)
        for end in range(size, len(prompt) + 1, size):
            last = hash((last, prompt[end - size : end]))
            self.hashes.append(last)


class RecentPrompts:
    """The texts that this frontend has lately sent to one worker."""

    def __init__(self) -> None:
        # The first is the next to go.
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, prompt: PrefixHashes) -> int:
        misses = (at for at, chunk in enumerate(prompt.hashes) if chunk not in self._hashes)
        return next(misses, len(prompt.hashes)) * _CHUNK_TOKENS

    def remember(self, prompt: PrefixHashes) -> None:
        for chunk in reversed(prompt.hashes):
            self._hashes[chunk] = None
            self._hashes.move_to_end(chunk)
        while len(self._hashes) * _CHUNK_TOKENS > _REMEMBERED_TOKENS:
            self._hashes.popitem(last=False)
