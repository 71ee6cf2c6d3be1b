"""What a dialect makes of a request for one model, and where its reply goes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

from tokenyard_frontend.execution.work import Work

DONE = b"data: [DONE]\n\n"


class Events(Protocol):
    """The client's event stream."""

    # Whether an event has been sent. Until then an error is an HTTP error, and the request can start again.
    begun: bool

    def send(self, events: bytes, /) -> None: ...


class Body(NamedTuple):
    """A whole reply. If events have begun, it is the last of them, and the status is for the log."""

    content: bytes
    status: int = 200
    content_type: str = "application/json"


class Reply(Protocol):
    """The work that a request needs, with the sinks that turn its output into the client's form."""

    @property
    def work(self) -> Sequence[Work]:
        """A `Generation` for each choice, an `Embed` for each input, or one `Forward`."""

    async def finish(self) -> Body:
        """Called when all of the work is done."""

    def close(self) -> None:
        """Always called last."""


def event(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)
