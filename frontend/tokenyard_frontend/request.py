"""What a client asked for, and the record of what became of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from msgspec import Struct

from tokenyard_frontend.media.images import Image


class Request(Struct, frozen=True, kw_only=True):
    """A request that has been read and has passed the limits. Nothing in it depends on a model."""

    id: str
    # Whether the client chose the id.
    named: bool = False
    route: str
    caller: str = ""
    # Those that a worker may see, by their lower-case names.
    headers: Mapping[str, str] = {}
    # The body, as JSON and parsed.
    raw: bytes
    body: dict[str, Any]
    images: list[Image] = []
    priority: int = 0
    # How many places it takes in the queue: `n` times its prompts.
    choices: int = 1
    # Of the frontend's own span, if it makes one.
    traceparent: str = ""

    @property
    def model(self) -> str | None:
        return self.body.get("model")


@dataclass(slots=True)
class Usage:
    """Counts of tokens. `cached` is a part of `prompt`."""

    prompt: int = 0
    cached: int = 0
    output: int = 0


@dataclass(slots=True)
class Record:
    """What the log line, the metrics and the span say about a request. It is filled in as that goes on."""

    began: float = field(default_factory=monotonic)
    # The name under which it was served, and the last worker that had it.
    model: str = ""
    worker: str = ""
    # Spent waiting until it first had a worker.
    queue_seconds: float = 0.0
    # From `began` to a worker's first output.
    first_token_seconds: float | None = None
    # How often it went on to another worker. Each choice or input counts.
    moves: int = 0
    usage: Usage = field(default_factory=Usage)
