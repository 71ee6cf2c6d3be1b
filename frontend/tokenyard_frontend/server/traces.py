"""One span for each request, by OpenTelemetry's conventions for HTTP servers and for generative AI.

Without a collector, nothing here is even imported.
"""

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenyard_frontend.server.call import NO_ROUTE, Call

_W3C = TraceContextTextMapPropagator()
_METHODS = ("CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE")
_MOST_CHARACTERS = 256


class Tracer:
    """Makes spans, and sends them to a collector."""

    def __init__(self, endpoint: str) -> None:
        # $OTEL_SERVICE_NAME and $OTEL_RESOURCE_ATTRIBUTES beat the default name.
        resource = Resource.create({"service.name": "tokenyard-frontend"}).merge(
            OTELResourceDetector().detect()
        )
        provider = TracerProvider(resource=resource)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = provider.get_tracer("tokenyard")

    def begin(self, call: Call) -> Span:
        attributes = _about_request(call)
        method = call.http.method if call.http.method in _METHODS else "HTTP"
        name = method if call.route == NO_ROUTE else f"{method} {call.route}"
        parent = _W3C.extract({field: value for field in _W3C.fields if (value := call.header(field))})
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, _present(attributes))
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, set_span_in_context(span))
        call.traceparent = carrier.get("traceparent", "")
        return span

    def end(self, call: Call, span: Span) -> None:
        attributes: dict[str, str | int | None] = {
            "http.response.status_code": call.status,
            "tokenyard.request_id": call.id,
            "tokenyard.caller": call.caller,
        }
        if call.endpoint:
            attributes |= _about_model(call)
        if call.status >= 500:
            attributes["error.type"] = str(call.status)
            span.set_status(StatusCode.ERROR)
        span.set_attributes(_present(attributes))
        span.end()


def _about_request(call: Call) -> dict[str, str | int | None]:
    http = call.http
    return {
        "http.request.method": http.method if http.method in _METHODS else "_OTHER",
        "http.route": None if call.route == NO_ROUTE else call.route,
        "url.path": http.rel_url.raw_path.encode(errors="replace").decode()[:_MOST_CHARACTERS],
        "url.scheme": "http",
        "network.protocol.version": f"{http.version.major}.{http.version.minor}",
        "client.address": http.remote,
        "user_agent.original": call.header("User-Agent") or None,
        "gen_ai.operation.name": call.endpoint.operation if call.endpoint else None,
    }


def _about_model(call: Call) -> dict[str, str | int | None]:
    record = call.record
    return {
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.model": (record.asked_model or record.model)[:_MOST_CHARACTERS] or None,
        "gen_ai.response.model": record.model or None,
        "gen_ai.usage.input_tokens": record.usage.prompt,
        "gen_ai.usage.cache_read.input_tokens": record.usage.cached,
        "gen_ai.usage.output_tokens": record.usage.output,
    }


def _present(attributes: dict[str, str | int | None]) -> dict[str, str | int]:
    return {name: value for name, value in attributes.items() if value is not None}
