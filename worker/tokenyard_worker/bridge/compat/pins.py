"""Makes the ids and dates in a recorded stream come from its seed and its time."""

import datetime
import random
import sys
import time
import uuid
from contextvars import copy_context
from types import SimpleNamespace
from typing import Any

from tokenyard_worker.bridge.replay import RECORDING

_MAKE_IDS = ("vllm.entrypoints.", "vllm.parser.", "vllm.tool_parsers.")
_RENDER_DATES = ("vllm.entrypoints.openai.parser.harmony_utils", "transformers.utils.chat_template_utils")


def pin_ids_and_clocks(renderer: Any) -> None:
    """Call it once the handlers and their parsers are loaded. A source that it misses fails the replay."""
    for name, module in list(sys.modules.items()):
        pins: list[tuple[object, object]] = []
        if name == "vllm.utils" or name.startswith(_MAKE_IDS):
            pins += [(uuid, _like(uuid, uuid4=_uuid4)), (uuid.uuid4, _uuid4), (random.choices, _choices)]
        if name.startswith("vllm.entrypoints.") and name.endswith(".serving"):
            pins.append((time, _like(time, time=_now)))
        if name in _RENDER_DATES:
            pins += [(datetime, _like(datetime, datetime=_Datetime)), (datetime.datetime, _Datetime)]
        for original, pinned in pins:
            for attribute in [key for key, value in vars(module).items() if value is original]:
                setattr(module, attribute, pinned)
    # Templates run in a thread, and may ask for the date.
    submit = renderer._executor.submit
    renderer._executor.submit = lambda *call, **options: submit(copy_context().run, *call, **options)


def _like(module: object, **changes: object) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | changes)


def _now() -> float:
    recording = RECORDING.get()
    return recording.started if recording else time.time()


def _uuid4() -> uuid.UUID:
    recording = RECORDING.get()
    return uuid.UUID(int=recording.random.getrandbits(128), version=4) if recording else uuid.uuid4()


def _choices(letters: str, k: int) -> list[str]:
    recording = RECORDING.get()
    return (recording.random if recording else random).choices(letters, k=k)


class _Datetime(datetime.datetime):
    """Its `now` is pinned."""

    @classmethod
    def now(cls, tz: datetime.tzinfo | None = None) -> "_Datetime":
        return cls.fromtimestamp(_now(), tz)
