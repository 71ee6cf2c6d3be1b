"""A request's body as a JSON object, within the limits on size, time, nesting and list length."""

import asyncio
import codecs
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from tokenyard_api.errors import ApiError
from tokenyard_api.options import FrontendOptions

# An empty list is 3 bytes of JSON and 60 of memory, so the size alone does not bound the cost.
_MOST_BRACKETS = 2_000_000
_LISTS = ("messages", "tools", "documents", "logit_bias")


async def read(request: web.BaseRequest, options: FrontendOptions) -> bytes:
    if request.content_type != "application/json":
        raise ApiError(400, "The request needs the header `Content-Type: application/json`.")
    _check_size(request.content_length or 0, options)
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        if request.content.is_eof():
            body = request.content.read_nowait()
        else:
            async with asyncio.timeout(options.body_timeout):
                body = await _read_rest(request, options)
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {options.body_timeout:g} seconds.") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise ApiError(400, "The body is cut short, or does not match its Content-Encoding.") from None
    _check_size(len(body), options)
    return body.removeprefix(codecs.BOM_UTF8)


async def _read_rest(request: web.BaseRequest, options: FrontendOptions) -> bytes:
    parts, size = [], 0
    async for part in request.content.iter_any():
        parts.append(part)
        _check_size(size := size + len(part), options)
    return b"".join(parts)


def _check_size(size: int, options: FrontendOptions) -> None:
    if size > options.body_size:
        raise ApiError(413, f"The body is larger than {options.body_size} bytes (frontend.limits.bodySize).")


def parse(raw: bytes, options: FrontendOptions) -> dict[str, Any]:
    brackets = raw.count(b"[") + raw.count(b"{")
    if brackets > _MOST_BRACKETS:
        raise ApiError(413, f"The body has more than {_MOST_BRACKETS} opening brackets.")
    try:
        body = msgspec.json.decode(raw)
        too_deep = brackets > options.nesting and _deeper_than(body, options.nesting)
    except RecursionError:
        too_deep = True
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if too_deep:
        raise ApiError(400, f"The body is nested deeper than {options.nesting} (frontend.limits.nesting).")
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    for field in _LISTS:
        if isinstance(items := body.get(field), list | dict) and len(items) > options.list_length:
            problem = f"`{field}` has more than {options.list_length} entries (frontend.limits.listLength)."
            raise ApiError(400, problem, field)
    return body


def _deeper_than(value: Any, most: int) -> bool:
    level = [value]
    for _ in range(most):
        members = (c.values() if isinstance(c, dict) else c for c in level if isinstance(c, list | dict))
        level = [inner for group in members for inner in group if isinstance(inner, list | dict)]
    return bool(level)
