"""A stream of server-sent events that can be written to without awaiting."""

from time import monotonic

import msgspec
from aiohttp import HttpVersion11, web

from tokenyard_frontend import metrics
from tokenyard_frontend.server.call import Call

DONE = b"data: [DONE]\n\n"
# A client that is this far behind is not reading, and is cut off. It delays nobody else meanwhile.
MOST_UNREAD_BYTES = 32 * 2**20
_CHECK_EVERY_BYTES = 2**16


def event(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


class _Response(web.StreamResponse):
    # The head goes with the first events, and wakes the client once.
    _send_headers_immediately = False


class EventStream:
    """Holds events until `open`, so that an error before the first token can still be an HTTP error.

    After that, `send` writes to the socket itself. Going through a task for each stream would cost a
    quarter more CPU for each token.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._held: list[bytes] | None = []
        self._unchecked = 0
        self._chunked = call.http.version >= HttpVersion11
        self._transport = call.http.transport

    def send(self, events: bytes) -> None:
        if self._held is not None:
            self._held.append(events)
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

    async def open(self, last: bytes = b"") -> web.StreamResponse:
        """Something must have been sent. With its `last` events, the whole stream takes one write."""
        headers = self._call.headers("text/event-stream; charset=utf-8")
        # The second header tells nginx not to hold the events back.
        response = _Response(headers=headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        await response.prepare(self._call.http)
        held, self._held = self._held, None
        await (response.write_eof if last else response.write)(b"".join(held or ()) + last)
        metrics.FIRST_TOKEN.observe(monotonic() - self._call.began)
        return response
