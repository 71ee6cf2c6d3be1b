import pytest
from grpc import StatusCode

from tokenyard_api.errors import WorkerError

EXPECTED = {
    "OK": (502, "BadGatewayError", True),
    "CANCELLED": (503, "ServiceUnavailableError", True),
    "UNKNOWN": (500, "InternalServerError", False),
    "INVALID_ARGUMENT": (400, "BadRequestError", False),
    "DEADLINE_EXCEEDED": (504, "GatewayTimeoutError", True),
    "NOT_FOUND": (404, "NotFoundError", False),
    "ALREADY_EXISTS": (409, "ConflictError", False),
    "PERMISSION_DENIED": (403, "PermissionDeniedError", False),
    "RESOURCE_EXHAUSTED": (429, "RateLimitError", True),
    "FAILED_PRECONDITION": (400, "BadRequestError", False),
    "ABORTED": (503, "ServiceUnavailableError", True),
    "OUT_OF_RANGE": (400, "BadRequestError", False),
    "UNIMPLEMENTED": (501, "NotImplementedError", False),
    "INTERNAL": (500, "InternalServerError", True),
    "UNAVAILABLE": (503, "ServiceUnavailableError", True),
    "DATA_LOSS": (500, "InternalServerError", True),
    "UNAUTHENTICATED": (502, "BadGatewayError", True),
}


@pytest.mark.parametrize("code", StatusCode, ids=lambda code: code.name)
def test_every_code_has_a_status_a_type_and_a_retry_decision(code):
    status, kind, retry = EXPECTED[code.name]
    error = WorkerError.from_number(WorkerError(code, "").number, "two\nlines", "top_p")
    body = {"error": {"message": "two\nlines", "type": kind, "param": "top_p", "code": status}}
    assert (error.code, error.retry, error.for_client().body()) == (code, retry, body)


def test_a_code_from_the_future_is_unknown():
    assert WorkerError.from_number(99, "").code == StatusCode.UNKNOWN
