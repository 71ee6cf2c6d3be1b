"""Requests that vLLM's own handlers answer, behind the frontend's keys, limits, queue and routing."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress

import msgspec
from aiohttp import web

from tokenyard_api import forwarding
from tokenyard_api.errors import ApiError
from tokenyard_api.stubs.link_pb2 import HttpReply, HttpRequest
from tokenyard_frontend.dialects import anthropic
from tokenyard_frontend.execution.exchange import StagedExchange
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.server.call import Call, Usage
from tokenyard_frontend.server.events import DONE, EventStream, event

_HEADERS = (
    "anthropic-beta",
    "anthropic-version",
    "traceparent",
    "tracestate",
    "x-session-id",
)
# These name their events, and end without [DONE].
_NAMED_EVENTS = ("/v1/messages", "/v1/responses")
# vLLM sends these before the engine has seen the request.
_OPENINGS = (b"event: response.created\n", b"event: response.in_progress\n")
_ERRORS = (b'data: {"error"', b"event: error")


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Counts(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None


class _Error(msgspec.Struct):
    code: int | None = None
    type: str = ""


class _Payload(msgspec.Struct):
    """The parts of any reply or event that the frontend reads."""

    usage: _Counts | None = None
    error: _Error | None = None
    message: "_Payload | None" = None
    response: "_Payload | None" = None


async def pass_through(call: Call, dispatcher: Dispatcher, fingerprint: str) -> web.StreamResponse:
    headers = {name: value for name in _HEADERS if (value := call.header(name))}
    headers["content-type"] = "application/json"
    if call.traceparent:
        headers["traceparent"] = call.traceparent
    if call.named or "request_id" not in call.body:
        headers["x-request-id"] = call.id
    if priority := call.priority:
        headers["x-vllm-priority"] = str(priority)
        # The handlers of the other tasks do not read the header.
        if call.route not in forwarding.ROUTES["generate"] and call.body.get("priority") != priority:
            call.body["priority"] = priority
            call.raw = msgspec.json.encode(call.body)
    request = HttpRequest(method="POST", path=call.route, headers=headers, body=call.raw)
    exchange = StagedExchange(dispatcher, fingerprint, request, call)
    async with aclosing(exchange.replies()) as replies:
        head, parts = HttpReply(), list[bytes]()
        async for reply in replies:
            if reply.status:
                head, parts = reply, []
            parts.append(reply.body)
            streams = head.content_type.startswith("text/event-stream")
            if streams and reply.body and not reply.body.startswith(_OPENINGS):
                exchange.commit()
                return await _relay_events(call, b"".join(parts), replies, exchange.for_client)
    content = exchange.for_client(b"".join(parts))
    _count(content, call.usage)
    return call.reply(content, head.status, head.content_type or "application/json")


async def _relay_events(
    call: Call, first: bytes, rest: AsyncIterator[HttpReply], for_client: Callable[[bytes], bytes]
) -> web.StreamResponse:
    first = for_client(first)
    # vLLM sends its stream's head before the engine has seen the request.
    if first.startswith(_ERRORS) and (error := _read(data := _data(first)[0]).error):
        return call.reply(data, error.code or anthropic.STATUSES.get(error.type, 500))
    stream = EventStream(call)
    call.status = _relay(call, stream, first)
    response = await stream.open()
    try:
        async for reply in rest:
            call.status = max(call.status, _relay(call, stream, for_client(reply.body)))
            if reply.prompt_tokens:
                call.usage.prompt, call.usage.output = reply.prompt_tokens, reply.output_tokens
    except ApiError as error:
        call.status = error.status
        named = call.route in _NAMED_EVENTS
        stream.send(
            b"event: error\n" + event({"type": "error"} | call.error_body(error))
            if named
            else event(error.body()) + DONE
        )
    return response


def _relay(call: Call, stream: EventStream, events: bytes) -> int:
    if events:
        stream.send(events)
    if b'"usage":{' in events or b'"usage": {' in events:
        for data in _data(events):
            _count(data, call.usage)
    return 500 if events.startswith(_ERRORS) else 200


def _data(events: bytes) -> list[bytes]:
    return [line[6:] for line in events.split(b"\n") if line.startswith(b"data: ")]


def _read(data: bytes) -> _Payload:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(data, type=_Payload)
    return _Payload()


def _count(data: bytes, usage: Usage) -> None:
    payload = _read(data)
    if counts := (payload.message or payload.response or payload).usage:
        usage.prompt = counts.prompt_tokens or counts.input_tokens or usage.prompt
        usage.output = counts.completion_tokens or counts.output_tokens or usage.output
        if details := counts.prompt_tokens_details or counts.input_tokens_details:
            usage.cached = details.cached_tokens or 0
