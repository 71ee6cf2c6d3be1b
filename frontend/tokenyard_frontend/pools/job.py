"""A piece of work that needs a place on a worker, and may need another if that worker is lost."""

from abc import ABC, abstractmethod
from itertools import count
from typing import TYPE_CHECKING

from tokenyard_api.errors import ApiError
from tokenyard_frontend.pools.prefix_index import Hit

if TYPE_CHECKING:
    from tokenyard_frontend.workers.worker import Worker

_arrivals = count()


class ModelReplaced(ApiError):
    """Only workers of another model are left. Nothing was sent yet, so the request can start again."""

    def __init__(self) -> None:
        super().__init__(503, "The model was replaced while the request waited.")


class Home:
    """Where the choices of one request run. Spread out, a request that kills engines would kill them all."""

    worker: "Worker | None" = None


class Job(ABC):
    home: Home | None = None
    # In tokens. Only a job that learns when its prompt is computed has one.
    tracked_prompt = 0

    def __init__(self, fingerprint: str, priority: int) -> None:
        """`fingerprint` is that of a `Model`, which may be an adapter."""
        self.fingerprint = fingerprint
        # What its worker's engine calls that adapter.
        self.engine_adapter = ""
        # Lower goes first. A job that moves keeps its place.
        self.order = (priority, next(_arrivals))
        self.worker: Worker | None = None
        # What it has added to that worker's backlog.
        self.backlog = 0
        self.done = False
        # The instance of the engine that has it, and of the last one that died under it.
        self.instance = ""
        self.died: str | None = None
        # The worker that last failed it, how often an engine has crashed on it, and its failures in a row.
        self.failed_on: Worker | None = None
        self.crashes = 0
        self.failures = 0
        # Since when no worker of its model has been ready.
        self.stranded_since: float | None = None

    def fits(self, worker: "Worker") -> bool:
        return self.fingerprint in worker.serves

    def hits(self, workers: "list[Worker]") -> list[Hit]:
        """How much of its prompt is cached where, longest first."""
        return []

    def prompt_is_computed(self) -> None:
        if self.worker:
            self.worker.load.add(backlog=-self.backlog)
        self.backlog = 0

    def cached_at(self, worker: "Worker") -> int:
        return next((tokens for tokens, holders in self.hits([worker]) if holders & worker.bit), 0)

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
