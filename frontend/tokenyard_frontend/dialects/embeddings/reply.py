"""The reply to an embedding request, in OpenAI's form."""

import time
from collections.abc import Iterator

from tokenyard_api.stubs.link_pb2 import Capabilities, Embedding
from tokenyard_frontend.dialects.embeddings.inputs import EmbeddingRequest, make_inputs
from tokenyard_frontend.dialects.pieces import Lazy, encode, in_pieces
from tokenyard_frontend.dialects.replies import Body, Events, Json
from tokenyard_frontend.dialects.requests import convert
from tokenyard_frontend.execution.embed import Embed
from tokenyard_frontend.execution.work import total_usage
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.request import Request

# An input's message, task and place in the queue.
_INPUT_BYTES = 2**11
# A reply with more bytes of vectors is made in pieces, between other work.
_LARGE_BYTES = 2**15


class EmbeddingReply:
    """One piece of work for each input."""

    def __init__(self, request: Request, events: Events, model: Model, worker: Capabilities) -> None:
        self._model = model
        self._memory = request.memory
        asked = convert(request.body, EmbeddingRequest)
        self._id = "embd-" + (request.id if request.named else asked.request_id or request.id)
        self._as_floats = asked.encoding_format == "float"
        self._vectors: dict[int, bytes] = {}
        self.work = []
        for index, message in enumerate(make_inputs(model, asked, request.memory)):
            message.priority = request.priority
            self.work.append(Embed(index, message, self._take))
        request.memory.grow(_INPUT_BYTES * len(self.work))

    def finish(self) -> Body:
        tokens = total_usage(self.work).prompt
        body = {
            "id": self._id,
            "object": "list",
            "created": int(time.time()),
            "model": self._model.names[0],
            "data": Lazy(self._entries),
            "usage": {
                "prompt_tokens": tokens,
                "total_tokens": tokens,
                "completion_tokens": 0,
                "completion_tokens_details": None,
            },
        }
        is_large = len(self._vectors) * len(self._vectors[0]) > _LARGE_BYTES
        return Body(in_pieces(body) if is_large else encode(body))

    def close(self) -> None:
        """The work refers back to this reply, and neither should wait for the garbage collector."""
        self.work.clear()

    def _take(self, index: int, embedding: Embedding) -> None:
        vector = embedding.vector
        self._memory.grow_in_lumps(len(vector))
        self._vectors[index] = vector

    def _entries(self) -> Iterator[Json]:
        for index in range(len(self._vectors)):
            vector = self._vectors[index]
            # msgspec writes bytes as base64.
            shown = memoryview(vector).cast("f").tolist() if self._as_floats else vector
            yield {"index": index, "object": "embedding", "embedding": shown}
