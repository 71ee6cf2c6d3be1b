"""What the sidecar needs of an engine server. Calls fail with `AioRpcError` or `WorkerError`."""

from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from grpc import StatusCode
from grpc.aio import AioRpcError

from tokenyard_api.errors import WorkerError
from tokenyard_api.stubs.control_pb2 import ServerInfo
from tokenyard_api.stubs.control_pb2_grpc import ControlStub
from tokenyard_api.stubs.link_pb2 import Activity, Commands, Error, Output

LINK = "/tokenyard.v1.Link/"
CALL_ERRORS = (AioRpcError, WorkerError)


class Observation(NamedTuple):
    activity: Activity
    # Empty until the engine is ready.
    server: ServerInfo
    # Why the model cannot be described, although the engine runs.
    unreadable_model: str = ""


class Connection(Protocol):
    """One `Link.Connect` call."""

    async def accepted(self) -> None: ...

    async def send(self, commands: Commands) -> None: ...

    async def receive(self) -> bytes:
        """The next `Step`, serialized. It also raises any failure of `send`."""

    def close(self) -> None:
        """Abort the open streams."""


class EngineServer(Protocol):
    control: ControlStub

    async def observe(self) -> Observation: ...

    def connect(self) -> Connection: ...

    def call(self, method: str, request: bytes) -> AsyncGenerator[bytes, None]:
        """Any other method of `Link`, with its messages serialized."""

    async def metrics(self) -> bytes:
        """vLLM's own, in Prometheus's text format."""

    async def close(self) -> None: ...


def as_worker_error(error: AioRpcError | WorkerError) -> WorkerError:
    """For a call that the engine had accepted."""
    if isinstance(error, WorkerError):
        return error
    if error.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):
        return engine_lost(f"The engine has stopped: {error.details()}")
    return WorkerError(error.code(), error.details() or "")


def unavailable(message: str) -> WorkerError:
    return WorkerError(StatusCode.UNAVAILABLE, message)


def engine_lost(message: str) -> WorkerError:
    """Frontends count this against the open requests, since one of them may be the cause."""
    return WorkerError(StatusCode.ABORTED, message)


def failed_output(stream: int, error: WorkerError) -> Output:
    return Output(stream=stream, error=Error(code=error.number, message=error.message, param=error.param))
