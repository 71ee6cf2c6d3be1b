"""Requests that vLLM's own handlers answer, behind the frontend's keys, limits, queue and routing."""

from contextlib import suppress

import msgspec

from tokenyard_api import forwarding
from tokenyard_api.stubs.link_pb2 import HttpReply, HttpRequest
from tokenyard_frontend.dialects import anthropic
from tokenyard_frontend.dialects.replies import Body, Events
from tokenyard_frontend.execution.forward import Forward
from tokenyard_frontend.request import Request, Usage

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
    # Anthropic's `input_tokens` leaves these out.
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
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


class ForwardedReply:
    """One piece of work, and its sink. Events pass through as they come, and any other reply is gathered."""

    def __init__(self, request: Request, events: Events) -> None:
        self._request = request
        self._events = events
        self.work = [Forward(request, _message_for(request), self)]
        self.begin("")

    def begin(self, adapter: str) -> None:
        self._adapter = adapter
        self._status = 0
        self._content_type = ""
        self._held: list[bytes] = []
        self.usage = Usage()

    def take(self, reply: HttpReply) -> bool:
        if reply.status:
            self._status = reply.status
            self._content_type = reply.content_type
        if reply.body and self._content_type.startswith("text/event-stream"):
            self._take_events(reply.body)
        else:
            self._held.append(reply.body)
        self.usage.prompt = reply.prompt_tokens or self.usage.prompt
        self.usage.cached = reply.cached_tokens or self.usage.cached
        self.usage.output = reply.output_tokens or self.usage.output
        return self._events.begun

    async def finish(self) -> Body:
        if self._events.begun:
            return Body(b"", self._status)
        content = self._for_client(b"".join(self._held))
        # vLLM sends its stream's head before the engine has seen the request.
        if content.startswith(_ERRORS):
            data = _data(content)[0]
            error = _read(data).error or _Error()
            return Body(data, error.code or anthropic.STATUSES.get(error.type, 500))
        _count(content, self.usage)
        return Body(content, self._status, self._content_type or "application/json")

    def close(self) -> None:
        """The work refers back to this reply, and neither should wait for the garbage collector."""
        self.work.clear()

    def _take_events(self, events: bytes) -> None:
        if events.startswith(_ERRORS):
            error = _read(_data(events)[0]).error or _Error()
            self._status = error.code or anthropic.STATUSES.get(error.type, 500)
        if not self._events.begun:
            self._held.append(events)
            held = b"".join(self._held)
            if events.startswith(_OPENINGS) or held.startswith(_ERRORS):
                return
            events = held
            self._held = []
        self._events.send(self._for_client(events))
        if b'"usage":{' in events or b'"usage": {' in events:
            for data in _data(events):
                _count(data, self.usage)

    def _for_client(self, content: bytes) -> bytes:
        """With the adapter under the name that the client knows."""
        if not self._adapter:
            return content
        return content.replace(self._adapter.encode(), self._request.body["model"].encode())


def _message_for(request: Request) -> HttpRequest:
    headers = {**request.headers, "content-type": "application/json"}
    body = request.raw
    if request.traceparent:
        headers["traceparent"] = request.traceparent
    if request.named or "request_id" not in request.body:
        headers["x-request-id"] = request.id
    if request.priority:
        headers["x-vllm-priority"] = str(request.priority)
        # The handlers of the other tasks do not read the header.
        generates = request.route in forwarding.ROUTES["generate"]
        if not generates and request.body.get("priority") != request.priority:
            request.body["priority"] = request.priority
            body = msgspec.json.encode(request.body)
    return HttpRequest(method="POST", path=request.route, headers=headers, body=body)


def _data(events: bytes) -> list[bytes]:
    return [line[6:] for line in events.split(b"\n") if line.startswith(b"data: ")]


def _read(data: bytes) -> _Payload:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(data, type=_Payload)
    return _Payload()


def _count(data: bytes, usage: Usage) -> None:
    payload = _read(data)
    if (counts := (payload.message or payload.response or payload).usage) is None:
        return
    read = counts.cache_read_input_tokens or 0
    apart = read + (counts.cache_creation_input_tokens or 0)
    details = counts.prompt_tokens_details or counts.input_tokens_details or _Details()
    usage.prompt = counts.prompt_tokens or (counts.input_tokens or 0) + apart or usage.prompt
    usage.cached = details.cached_tokens or read or usage.cached
    usage.output = counts.completion_tokens or counts.output_tokens or usage.output
