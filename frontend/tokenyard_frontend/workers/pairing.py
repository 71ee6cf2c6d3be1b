"""What a frontend remembers of one worker: its failed transfers, and the texts that it has been sent."""

from collections import OrderedDict
from itertools import accumulate
from time import monotonic

# Roughly, in text.
TOKEN_BYTES = 4
_CHUNK_TOKENS = 64
# Less than a GPU's cache holds. A wrong guess costs the worker a prefill, and changes no answer.
_REMEMBERED_TOKENS = 2**18
_MOST_FAILURES = 3
_REST_SECONDS = 60


class Outline:
    """A prompt that only the engine can tokenize, as a hash for each chunk and those before it."""

    def __init__(self, prompt: bytes, salt: str) -> None:
        size = _CHUNK_TOKENS * TOKEN_BYTES
        chunks = (prompt[end - size : end] for end in range(size, len(prompt) + 1, size))
        self.tokens = len(prompt) // TOKEN_BYTES
        self.hashes = list(accumulate(chunks, lambda *pair: hash(pair), initial=hash(salt)))[1:]


class Pairing:
    def __init__(self) -> None:
        # The first is the next to go.
        self._cached: OrderedDict[int, None] = OrderedDict()
        # By the other engine's instance: its failures in a row, and the time of the last.
        self._failures: dict[str, tuple[int, float]] = {}

    def cached_tokens(self, prompt: Outline) -> int:
        misses = (at for at, chunk in enumerate(prompt.hashes) if chunk not in self._cached)
        return next(misses, len(prompt.hashes)) * _CHUNK_TOKENS

    def remember(self, prompt: Outline) -> None:
        for chunk in reversed(prompt.hashes):
            self._cached[chunk] = None
            self._cached.move_to_end(chunk)
        while len(self._cached) * _CHUNK_TOKENS > _REMEMBERED_TOKENS:
            self._cached.popitem(last=False)

    def arrived_from(self, instance: str) -> None:
        self._failures.pop(instance, None)

    def lost_from(self, instance: str) -> None:
        self._failures[instance] = self._failures.get(instance, (0, 0))[0] + 1, monotonic()

    def failing(self, instance: str) -> bool:
        return self._failures.get(instance, (0, 0))[0] >= _MOST_FAILURES

    def shuns(self, instance: str) -> bool:
        """After a rest it gets another try."""
        return self.failing(instance) and monotonic() < self._failures[instance][1] + _REST_SECONDS
