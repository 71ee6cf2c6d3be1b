"""A blocking client of an engine server, for the tests of both."""

import json
import queue
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokenyard_api.stubs import link_pb2 as pb
from tokenyard_api.stubs.inference_pb2 import GenerateRequest, GenerateResponse
from tokenyard_api.stubs.link_pb2_grpc import LinkStub

TIMEOUT = 600


def request(prompt, tokens=8, **fields):
    fields["stopping"] = {"max_new_tokens": tokens} | fields.get("stopping", {})
    return GenerateRequest(**{"token_ids": {"ids": prompt}, "temperature": 0} | fields)


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    @property
    def finish(self):
        assert not self.error.code, self.error
        return self.outputs[-1].response.outputs.finish_info

    @property
    def error(self):
        return self.outputs[-1].error

    @property
    def parsed(self):
        return [json.loads(output.parsed) for output in self.outputs]


class Connection:
    def __init__(self, channel):
        self._commands = queue.SimpleQueue()
        self.call = LinkStub(channel).Connect(iter(self._commands.get, None), timeout=TIMEOUT)
        self.answers, self.steps, self.ended = [], [], []

    def start(self, *starts):
        """Each is a request, or the fields of a `Start`. Streams are numbered from zero."""
        command = pb.Commands()
        for start in starts:
            command.starts.add(
                stream=len(self.answers), **(start if isinstance(start, dict) else {"request": start})
            )
            self.answers.append(Answer())
        self._commands.put(command)

    def abort(self, *streams):
        self._commands.put(pb.Commands(aborts=streams))

    def read_until(self, done):
        while not done():
            self.steps.append(step := next(self.call))
            assert not set(step.streams) & {output.stream for output in step.outputs}
            for stream, token in zip(step.streams, step.tokens, strict=True):
                self.answers[stream].tokens.append(token)
            for output in step.outputs:
                self.answers[output.stream].tokens += output.response.outputs.token_ids
                self.answers[output.stream].outputs.append(output)
                if output.HasField("error") or output.response.outputs.HasField("finish_info"):
                    self.ended.append(output.stream)

    def read_all(self):
        self.read_until(lambda: len(self.ended) == len(self.answers))
        return self.answers

    def close(self):
        self.call.cancel()
        self._commands.put(None)


@contextmanager
def connect(server):
    with server.channel() as channel:
        connection = Connection(channel)
        try:
            yield connection
        finally:
            connection.close()


def generate(server, *starts):
    with connect(server) as connection:
        connection.start(*starts)
        return connection.read_all()


def describe(server):
    with server.channel() as channel:
        return LinkStub(channel).Describe(pb.DescribeRequest(), timeout=TIMEOUT)


def forward(server, path, body=None, method="POST"):
    """The status and the body."""
    message = pb.HttpRequest(method=method, path=path, body=json.dumps(body).encode() if body else b"")
    with server.channel() as channel:
        replies = list(LinkStub(channel).Forward(message, timeout=TIMEOUT))
    return replies[0].status, b"".join(reply.body for reply in replies).decode(errors="replace")


class Recorder:
    """A sink, for the tests that run a part of the bridge in this process."""

    def __init__(self):
        self.events = []

    def cached(self, tokens):
        pass

    def token(self, token):
        self.events.append(token)

    def text(self, token, text, reasoning):
        delta = {"reasoning" if reasoning else "content": text}
        self.events.append(
            (GenerateResponse(outputs={"token_ids": [token]}), {"delta": delta, "finish_reason": None})
        )

    def respond(self, response, parsed=b""):
        self.events.append((response, json.loads(parsed or "null")))

    def fail(self, error):
        self.events.append((error.code, error.message))


def join_deltas(deltas):
    """As a client does: reasoning, content, and each call's name and arguments."""
    reasoning, content, calls = "", "", {}
    for delta in filter(None, deltas):
        reasoning += delta.get("reasoning") or ""
        content += delta.get("content") or ""
        for position, part in enumerate(delta.get("tool_calls") or ()):
            call = calls.setdefault(part.get("index", position), {"ids": 0, "name": "", "arguments": ""})
            call["ids"] += bool(part.get("id"))
            for key in ("name", "arguments"):
                call[key] += part["function"].get(key) or ""
    return reasoning, content, list(calls.values())
