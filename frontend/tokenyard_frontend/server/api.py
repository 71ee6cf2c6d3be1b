"""The API port: who may come in, and which handler answers."""

import logging
from collections.abc import Callable
from importlib.metadata import version

from aiohttp import web

from tokenyard_api.errors import ApiError
from tokenyard_api.options import FrontendOptions
from tokenyard_api.stubs import VLLM_VERSION
from tokenyard_frontend.pools.fleet import Fleet
from tokenyard_frontend.serve import serve
from tokenyard_frontend.server import openapi, reading
from tokenyard_frontend.server.call import Call
from tokenyard_frontend.server.events import EventStream
from tokenyard_frontend.server.keys import Keys

log = logging.getLogger(__name__)

_HEALTH = ("/health", "/ping")


class Api:
    def __init__(self, options: FrontendOptions, fleet: Fleet, keys: Keys | None) -> None:
        self._options, self._fleet, self._keys = options, fleet, keys
        self._tracer = None
        if options.otlp_endpoint:
            from tokenyard_frontend.server.traces import Tracer

            self._tracer = Tracer(options.otlp_endpoint, options.served_name)
        self._documents: dict[str, Callable[[], object]] = {
            "/v1/models": self._models,
            "/version": lambda: {"version": VLLM_VERSION, "tokenyard": version("tokenyard")},
            "/openapi.json": lambda: openapi.document(options),
        }
        # While set, each reply closes its connection, so that clients move to another frontend.
        self.draining = False
        self.open_requests = 0

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        call = Call(http, self.draining)
        if http.path in _HEALTH:
            serving = not self._fleet.unavailable_reason()
            return call.reply(b"") if serving else call.reply_error(self._fleet.unavailable())
        if http.method == "OPTIONS" and "Access-Control-Request-Method" in http.headers:
            return _preflight(call)
        span = self._tracer and self._tracer.begin(call)
        try:
            response = await self._route(call)
        except ApiError as error:
            response = call.reply_error(error)
        except ConnectionError:
            response = web.Response(status=call.status)
        except Exception:
            log.exception("A request failed", extra={"request_id": call.id})
            response = call.reply_error(ApiError(500, f"The frontend failed. Its log has request {call.id}."))
        finally:
            call.log_and_count()
            if self._tracer and span:
                self._tracer.end(call, span)
        if call.closes:
            response.force_close()
        return response

    async def _route(self, call: Call) -> web.StreamResponse:
        path = call.http.path
        method = "GET" if path in self._documents else "POST" if path in reading.PATHS else None
        if method:
            call.route = path
        if self._keys:
            call.caller = self._keys.caller(call.http.headers)
        if method is None:
            raise ApiError(404, f"There is no route {path[:200]!r}.")
        if call.http.method != method:
            response = call.reply_error(ApiError(405, f"{path} takes {method}."))
            response.headers["Allow"] = method
            return response
        if method == "GET":
            return call.reply_json(self._documents[path]())
        self.open_requests += 1
        try:
            return await self._serve(call)
        finally:
            self.open_requests -= 1

    async def _serve(self, call: Call) -> web.StreamResponse:
        request = await reading.read_request(call, self._options)
        events = EventStream(call)
        try:
            body = await serve(request, events, call.record, self._fleet)
        except ApiError as error:
            return await events.fail(error) if events.begun else call.reply_error(error)
        if not events.begun:
            return call.reply(*body)
        call.status = body.status
        return await events.end(body.content)

    def _models(self) -> object:
        catalogue = self._fleet.catalogue
        models, base = catalogue.models(), catalogue.last_model
        entries = [
            {
                "id": name,
                "object": "model",
                "created": model.created if model else 0,
                "owned_by": "vllm",
                "root": model.source if model else None,
                "parent": None if name in models else next(iter(models)),
                "max_model_len": model.max_length if model else catalogue.notice.max_model_len,
            }
            for name, model in (models | dict.fromkeys(catalogue.adapters(), base)).items()
        ]
        return {"object": "list", "data": entries}


def _preflight(call: Call) -> web.Response:
    """Like `vllm serve`, lets pages of any origin call the API. They still need a key."""
    response = call.reply(b"")
    response.headers["Access-Control-Allow-Methods"] = "GET, POST"
    response.headers["Access-Control-Allow-Headers"] = call.header("Access-Control-Request-Headers")
    return response
