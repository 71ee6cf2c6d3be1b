"""The least that a frontend does with the link, checking its rules on the way."""

from collections import defaultdict
from queue import SimpleQueue

from tests.conformance.messages import TIMEOUT
from tokenyard_api.stubs.inference_pb2 import GenerateResponse
from tokenyard_api.stubs.link_pb2 import Commands


class Frontend:
    """One Connect call. Each stream's outputs are merged into one reply, or end in an error."""

    def __init__(self, link):
        self._commands = SimpleQueue()
        self._steps = link.Connect(iter(self._commands.get, None), timeout=TIMEOUT)
        self.replies, self.errors = defaultdict(GenerateResponse), {}
        self.messages, self.ended = defaultdict(int), []

    def send(self, *starts, aborts=()):
        self._commands.put(Commands(starts=starts, aborts=aborts))

    def read(self):
        step = next(self._steps)
        in_outputs = {output.stream for output in step.outputs}
        assert not in_outputs & set(step.streams), "a stream in both forms"
        assert not {*in_outputs, *step.streams} & set(self.ended), "output after the end"
        for stream, token in zip(step.streams, step.tokens, strict=True):
            self.replies[stream].outputs.token_ids.append(token)
        for output in step.outputs:
            self.replies[output.stream].MergeFrom(output.response)
            if output.HasField("error"):
                self.errors[output.stream] = output.error
            if output.HasField("error") or output.response.outputs.HasField("finish_info"):
                self.ended.append(output.stream)
        for stream in {*in_outputs, *step.streams}:
            self.messages[stream] += 1

    def run(self, *starts):
        self.send(*starts)
        while not {start.stream for start in starts} <= set(self.ended):
            self.read()
        return [self.replies[start.stream].outputs for start in starts]

    def close(self):
        self._steps.cancel()
        self._commands.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
