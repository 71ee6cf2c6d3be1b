"""An OTLP collector that keeps what it gets."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self._server = [], grpc.server(ThreadPoolExecutor(1))
        self.services = set()
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def Export(self, request, context):
        attributes = (entry for each in request.resource_spans for entry in each.resource.attributes)
        self.services |= {entry.value.string_value for entry in attributes if entry.key == "service.name"}
        self.spans += [
            s for each in request.resource_spans for scope in each.scope_spans for s in scope.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None)
