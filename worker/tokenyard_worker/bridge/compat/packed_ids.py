"""Hands vLLM a prompt that is still packed. Like the tap, it is off with TOKENYARD_OUTPUT_TAP=0.

vLLM would take a list, look for its extremes, and pack it again for the engine core. The list costs a fifth
of a request's CPU here, and ten times the memory. Only the detokenizer needs one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np


class PackedIds(np.ndarray[tuple[int], np.dtype[np.int32]]):
    """vLLM sends an array to its core as it is."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return len(self) > 0


def packed_ids(prompt: memoryview) -> PackedIds:
    return PackedIds(len(prompt), np.int32, prompt)


def accept_packed_ids(renderer: Any) -> None:
    validate = renderer.validate_token_ids

    def validate_highest(token_ids: Sequence[int] | PackedIds, **more: Any) -> None:
        if isinstance(token_ids, PackedIds):
            # Read without a sign, as they were sent, none is too low.
            token_ids = [int(np.frombuffer(token_ids, np.uint32).max())]
        validate(token_ids, **more)

    renderer.validate_token_ids = validate_highest
