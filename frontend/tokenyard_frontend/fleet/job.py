"""A piece of work that needs a place on a worker, and may need another if that worker is lost."""

from abc import ABC, abstractmethod
from itertools import count
from typing import TYPE_CHECKING

from tokenyard_api.errors import ApiError

if TYPE_CHECKING:
    from tokenyard_frontend.fleet.worker import Worker

_arrivals = count()


class ModelReplaced(ApiError):
    """Only workers of another model are left. Nothing was sent yet, so the request can start again."""

    def __init__(self) -> None:
        super().__init__(503, "The model was replaced while the request waited.")


class Job(ABC):
    def __init__(self, fingerprint: str, priority: int) -> None:
        self.fingerprint = fingerprint
        # Lower goes first. A job that moves keeps its place.
        self.order = (priority, next(_arrivals))
        self.worker: Worker | None = None
        self.done = False
        # The worker that last failed it, the engines that died under it, and its failures in a row.
        self.failed_on: Worker | None = None
        self.crashes = 0
        self.failures = 0
        # Since when no worker of its model has been ready.
        self.stranded_since: float | None = None

    def fits(self, worker: "Worker") -> bool:
        return worker.state.fingerprint == self.fingerprint

    def rank(self, worker: "Worker") -> int:
        """Of the workers that fit and have room, the lowest gets it."""
        return worker.load

    @abstractmethod
    def start(self, worker: "Worker") -> None:
        """Begin on this worker, or go on from where the last one stopped."""

    @abstractmethod
    def stop(self) -> None:
        """Make the present worker let go, and ignore whatever it still sends."""

    @abstractmethod
    def fail(self, error: ApiError) -> None:
        """Tell the client that there will be no further attempt."""

    @property
    @abstractmethod
    def replied(self) -> bool:
        """Whether the client has seen part of the answer."""

    @property
    @abstractmethod
    def can_move(self) -> bool:
        """Whether another worker could take over now."""
