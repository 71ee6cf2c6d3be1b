"""One request to the API, from its first byte to its log line."""

import re
from dataclasses import dataclass, field
from secrets import token_hex
from time import monotonic

import msgspec
from aiohttp import web

from tokenyard_api.errors import ApiError
from tokenyard_api.logs import RequestLog
from tokenyard_frontend import metrics
from tokenyard_frontend.dialects import anthropic
from tokenyard_frontend.request import Record

log = RequestLog("tokenyard_frontend.requests")

_PLAIN = re.compile(r"[ -~]{1,1024}")


@dataclass(slots=True)
class Call:
    http: web.BaseRequest
    # Whether the reply is its connection's last.
    closes: bool = False
    # The path, if it is one of ours.
    route: str = "other"
    caller: str = ""
    id: str = field(init=False)
    # Whether the client chose the id.
    named: bool = field(init=False)
    # Of the frontend's own span, if it makes one.
    traceparent: str = ""
    record: Record = field(default_factory=Record)
    # What became of it. It stays 499 if the client hangs up.
    status: int = 499

    def __post_init__(self) -> None:
        given = self.header("X-Request-Id")
        self.named, self.id = bool(given), given or token_hex(16)

    def header(self, name: str) -> str:
        """A header's value, if it is plain enough to pass on and to log."""
        value = self.http.headers.get(name, "")
        return value if _PLAIN.fullmatch(value) else ""

    def headers(self, content_type: str) -> dict[str, str]:
        headers = {"Content-Type": content_type, "X-Request-Id": self.id}
        if self.closes:
            headers["Connection"] = "close"
        if "Origin" in self.http.headers:
            headers["Access-Control-Allow-Origin"] = "*"
        return headers

    def reply(
        self, content: bytes, status: int = 200, content_type: str = "application/json"
    ) -> web.Response:
        self.status = status
        return web.Response(body=content, status=status, headers=self.headers(content_type))

    def reply_json(self, value: object, status: int = 200) -> web.Response:
        return self.reply(msgspec.json.encode(value), status)

    def error_body(self, error: ApiError) -> dict[str, object]:
        return anthropic.error_body(error) if self.http.path in anthropic.ROUTES else error.body()

    def reply_error(self, error: ApiError) -> web.Response:
        response = self.reply_json(self.error_body(error), error.status)
        if error.final:
            response.headers["X-Should-Retry"] = "false"
        if error.status in (429, 503):
            response.headers["Retry-After"] = "1"
        elif error.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        elif error.status in (408, 413):
            response.force_close()
        return response

    def log_and_count(self) -> None:
        record = self.record
        usage = record.usage
        seconds = monotonic() - record.began
        first_token = record.first_token_seconds
        metrics.series(metrics.REQUESTS, self.route, self.status, self.caller).inc()
        metrics.series(metrics.DURATION, self.route).observe(seconds)
        if usage.prompt:
            metrics.series(metrics.PROMPT_TOKENS, self.caller).inc(usage.prompt)
            metrics.series(metrics.CACHED_TOKENS, self.caller).inc(usage.cached)
            metrics.series(metrics.OUTPUT_TOKENS, self.caller).inc(usage.output)
        log.info(
            "Request",
            request_id=self.id,
            route=self.route,
            status=self.status,
            caller=self.caller,
            model=record.model,
            worker=record.worker,
            moves=record.moves,
            queue_seconds=round(record.queue_seconds, 4),
            first_token_seconds=first_token and round(first_token, 4),
            prompt_tokens=usage.prompt,
            cached_tokens=usage.cached,
            output_tokens=usage.output,
            seconds=round(seconds, 4),
        )
