"""A stream of server-sent events that can be written to without awaiting."""

import asyncio
from contextlib import suppress
from time import monotonic

from aiohttp import HttpVersion11, web

from tokenyard_api.errors import ApiError
from tokenyard_frontend import metrics
from tokenyard_frontend.dialects.replies import DONE, event
from tokenyard_frontend.server.call import Call

# These name their events, and end without [DONE].
_NAMED_EVENTS = ("/v1/messages", "/v1/responses")
# A client that is this far behind is not reading, and is cut off. It delays nobody else meanwhile.
MOST_UNREAD_BYTES = 32 * 2**20
_CHECK_EVERY_BYTES = 2**16


class _Response(web.StreamResponse):
    # The head goes with the first events, and wakes the client once.
    _send_headers_immediately = False


class EventStream:
    """The first event opens it, so that an error before the first token can still be an HTTP error.

    After that, `send` writes to the socket itself. Going through a task for each stream would cost a
    quarter more CPU for each token.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._held: list[bytes] | None = []
        self._opening: asyncio.Task[web.StreamResponse] | None = None
        self.begun = False
        self._unchecked = 0
        self._chunked = call.http.version >= HttpVersion11
        self._transport = call.http.transport

    def send(self, events: bytes) -> None:
        if self._held is not None:
            self._held.append(events)
            if not self.begun:
                self.begun = True
                self._opening = asyncio.create_task(self._open())
            return
        transport = self._transport
        if transport is None or transport.is_closing():
            return
        size = len(events)
        transport.write(b"%x\r\n%b\r\n" % (size, events) if self._chunked else events)
        self._unchecked += size
        if self._unchecked > _CHECK_EVERY_BYTES:
            self._unchecked = 0
            if transport.get_write_buffer_size() > MOST_UNREAD_BYTES:
                transport.abort()

    async def end(self, last: bytes) -> web.StreamResponse:
        assert self._opening, "an event has been sent"
        response = await self._opening
        await response.write_eof(last)
        return response

    async def fail(self, error: ApiError) -> web.StreamResponse:
        call = self._call
        call.status = error.status
        if call.route in _NAMED_EVENTS:
            return await self.end(b"event: error\n" + event({"type": "error"} | call.error_body(error)))
        return await self.end(event(error.body()) + DONE)

    async def _open(self) -> web.StreamResponse:
        headers = self._call.headers("text/event-stream; charset=utf-8")
        # The second header tells nginx not to hold the events back.
        response = _Response(headers=headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        # If the client has gone, the request's own task learns of it.
        with suppress(ConnectionError):
            await response.prepare(self._call.http)
            held = b"".join(self._held or ())
            self._held = None
            await response.write(held)
        metrics.FIRST_TOKEN.observe(monotonic() - self._call.record.began)
        return response
