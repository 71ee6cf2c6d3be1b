"""The little HTTP that the CLI speaks."""

from http.client import HTTPResponse
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

_CONFIGURED = build_opener()
# A proxy in the environment is for the model hub, and cannot reach this machine's loopback.
_DIRECT = build_opener(ProxyHandler({}))


def open_url(
    url: str, body: bytes | None = None, *, api_key: str | None = None, timeout: float | None = None
) -> HTTPResponse:
    """POST if there is a body, and GET if not."""
    request = Request(url, body, {"Content-Type": "application/json"})
    if api_key := (api_key or "").strip():
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    opener = _DIRECT if urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost") else _CONFIGURED
    response: HTTPResponse = opener.open(request, timeout=timeout)
    return response
