"""One OpenTelemetry span for each request. Without a collector, nothing here is even imported."""

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenyard_frontend.server.call import Call

_W3C = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self, endpoint: str, model: str) -> None:
        provider = TracerProvider(resource=Resource.create({"service.name": "tokenyard-frontend"}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer, self._model = provider.get_tracer("tokenyard"), model

    def begin(self, call: Call) -> Span:
        parent = _W3C.extract({name: value for name in _W3C.fields if (value := call.header(name))})
        span = self._tracer.start_span("request", parent, SpanKind.SERVER)
        _W3C.inject(carrier := dict[str, str](), set_span_in_context(span))
        call.traceparent = carrier.get("traceparent", "")
        return span

    def end(self, call: Call, span: Span) -> None:
        span.update_name(f"{call.http.method} {call.route}")
        span.set_attributes(
            {
                "http.route": call.route,
                "http.response.status_code": call.status,
                "gen_ai.request.model": self._model,
                "gen_ai.usage.input_tokens": call.record.usage.prompt,
                "gen_ai.usage.output_tokens": call.record.usage.output,
                "tokenyard.request_id": call.id,
                "tokenyard.caller": call.caller,
            }
        )
        if call.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end()
