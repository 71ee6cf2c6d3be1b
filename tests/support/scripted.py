"""A worker in the test's own process, which says what the test tells it to. It grants no credit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.support.engines import SERVED_NAME
from tokenyard_api.stubs import link_pb2 as pb
from tokenyard_api.stubs import link_pb2_grpc as rpc
from tokenyard_worker.mock.model import Model

_MODEL = Model()


def one_token(start):
    """The serialized step that ends a stream with the letter A."""
    outputs = {"token_ids": _MODEL.encode("A"), "finish_info": {"finish_reason": "LENGTH"}}
    return pb.Step(outputs=[{"stream": start.stream, "response": {"outputs": outputs}}]).SerializeToString()


class ScriptedWorker(rpc.WorkerServicer, rpc.LinkServicer):
    """`forward` takes an `HttpRequest` and gives `HttpReply`s. `step` takes a `Start` and gives bytes."""

    def __init__(self, forward=None, step=one_token, names=(SERVED_NAME,), fingerprint="f", **state):
        self.forward, self.step = forward, step
        self.forwarded, self.started = [], []
        self.closed = threading.Event()
        self.card = pb.ModelCard(
            fingerprint=fingerprint,
            model="org/model",
            served_names=names,
            max_model_len=4096,
            vocab_size=_MODEL.vocab_size,
            tokenizer=_MODEL.tokenizer_json.encode(),
            chat_templates={"default": _MODEL.template},
        )
        defaults = {"name": "scripted", "pool": "workers", "phase": "READY", "instance": "1"}
        self.state = pb.WorkerState(fingerprint=fingerprint, **defaults | state)
        self.state.capabilities.forward = True
        connect = grpc.stream_stream_rpc_method_handler(self.Connect, pb.Commands.FromString)
        describe = grpc.unary_unary_rpc_method_handler(lambda *_: self.card.SerializeToString())
        relay = grpc.unary_stream_rpc_method_handler(
            self.Forward, pb.HttpRequest.FromString, pb.HttpReply.SerializeToString
        )
        methods = {"Connect": connect, "Describe": describe, "Forward": relay}
        link = grpc.method_handlers_generic_handler("tokenyard.v1.Link", methods)
        self._server = grpc.server(ThreadPoolExecutor(32), [link])
        rpc.add_WorkerServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def Watch(self, request, context):
        while context.is_active():
            yield self.state
            self.closed.wait(0.1)

    def Connect(self, incoming, context):
        context.send_initial_metadata(())
        for commands in incoming:
            for start in commands.starts:
                self.started.append(start)
                yield self.step(start)

    def Forward(self, request, context):
        self.forwarded.append(request)
        yield from self.forward(request)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(0)
        self.closed.set()
