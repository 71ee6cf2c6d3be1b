"""Errors in the shape that Anthropic's clients read."""

from tokenyard_api.errors import ApiError

ROUTES = ("/v1/messages", "/v1/messages/count_tokens")
_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
STATUSES = {name: status for status, name in _TYPES.items()}


def error_body(error: ApiError) -> dict[str, object]:
    kind = _TYPES.get(error.status, _TYPES[500 if error.status >= 500 else 400])
    return {"type": "error", "error": {"type": kind, "message": error.message}}
