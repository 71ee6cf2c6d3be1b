"""The life of one embedding request, and its reply in OpenAI's form."""

import asyncio
import time

import msgspec
from aiohttp import web

from tokenyard_api.errors import ApiError
from tokenyard_api.stubs.link_pb2 import Embedding, EmbedInput
from tokenyard_frontend.dialects.embeddings.inputs import make_inputs, naming_input, read_request
from tokenyard_frontend.execution.embed import EmbedJob
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.server.call import Call, Usage
from tokenyard_frontend.workers.worker import Worker


class EmbeddingReply:
    def __init__(self, call: Call, dispatcher: Dispatcher, model: Model, most_inputs: int) -> None:
        self.dispatcher, self.model = dispatcher, model
        self._call, self._request = call, read_request(call.body)
        self._inputs = make_inputs(model, self._request, most_inputs)
        priority = call.priority
        for message in self._inputs:
            message.priority = priority
        self._entries: dict[int, msgspec.Raw] = {}
        self._tokens = 0
        self._error: ApiError | None = None
        self.progress = asyncio.Event()

    async def run(self) -> web.StreamResponse:
        jobs = [_Input(self, index, message) for index, message in enumerate(self._inputs)]
        try:
            # One input waits at a time, so that a large batch takes one place in the queue and not all.
            for job in jobs:
                self.dispatcher.submit(job)
                while not job.placed:
                    await self._wait()
            while len(self._entries) < len(jobs):
                await self._wait()
        finally:
            for job in reversed(jobs):
                self.dispatcher.finish(job)
        self._call.usage = Usage(prompt=self._tokens)
        return self._call.reply_json(self._body())

    async def _wait(self) -> None:
        self.progress.clear()
        if not self._error:
            await self.progress.wait()
        if self._error:
            raise self._error

    def take(self, index: int, embedding: Embedding) -> None:
        """Each entry is encoded as it comes: a large batch at once would stall the other requests."""
        # msgspec writes bytes as base64.
        raw, as_floats = embedding.vector, self._request.encoding_format == "float"
        vector = memoryview(raw).cast("f").tolist() if as_floats else raw
        entry = {"index": index, "object": "embedding", "embedding": vector}
        self._entries[index] = msgspec.Raw(msgspec.json.encode(entry))
        self._tokens += embedding.prompt_tokens
        self.progress.set()

    def fail(self, index: int, error: ApiError) -> None:
        self._error = self._error or (naming_input(index, error) if error.param == "input" else error)
        self.progress.set()

    def _body(self) -> dict[str, object]:
        call, tokens = self._call, self._tokens
        return {
            "id": "embd-" + (call.id if call.named else self._request.request_id or call.id),
            "object": "list",
            "created": int(time.time()),
            "model": self.model.names[0],
            "data": [self._entries[index] for index in range(len(self._inputs))],
            "usage": {
                "prompt_tokens": tokens,
                "total_tokens": tokens,
                "completion_tokens": 0,
                "completion_tokens_details": None,
            },
        }


class _Input(EmbedJob):
    def __init__(self, reply: EmbeddingReply, index: int, message: EmbedInput) -> None:
        super().__init__(reply.dispatcher, reply.model.fingerprint, message)
        self._reply, self._index = reply, index
        self.placed = False

    def start(self, worker: Worker) -> None:
        super().start(worker)
        self.placed = True
        self._reply.progress.set()

    def take(self, embedding: Embedding) -> None:
        self._reply.take(self._index, embedding)

    def fail(self, error: ApiError) -> None:
        self._reply.fail(self._index, error)
