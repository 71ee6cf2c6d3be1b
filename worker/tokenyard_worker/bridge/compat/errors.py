"""vLLM's errors as gRPC statuses, with the message and the parameter that `vllm serve` would give."""

from typing import Any

from grpc import StatusCode

from tokenyard_api.errors import WorkerError
from tokenyard_worker.bridge.compat import names as vllm

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    404: StatusCode.NOT_FOUND,
    422: StatusCode.INVALID_ARGUMENT,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
}


def engine_died() -> WorkerError:
    return WorkerError(StatusCode.ABORTED, "The engine died.")


def from_exception(error: Exception) -> WorkerError:
    if isinstance(error, WorkerError):
        return error
    if isinstance(error, vllm.EngineDeadError):
        return engine_died()
    return _from_response(vllm.create_error_response(error))


def checked(result: Any) -> Any:
    """vLLM's handlers return some of their errors."""
    if isinstance(result, vllm.ErrorResponse):
        raise _from_response(result)
    return result


def _from_response(response: Any) -> WorkerError:
    error = response.error
    return WorkerError(_CODES.get(error.code, StatusCode.INTERNAL), error.message, error.param or "")
