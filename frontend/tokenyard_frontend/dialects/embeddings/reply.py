"""The reply to an embedding request, in OpenAI's form."""

import time

import msgspec

from tokenyard_api.stubs.link_pb2 import Embedding
from tokenyard_frontend.dialects.embeddings.inputs import make_inputs, read_request
from tokenyard_frontend.dialects.replies import Body
from tokenyard_frontend.execution.embed import Embed
from tokenyard_frontend.execution.work import total_usage
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.request import Request


class EmbeddingReply:
    """One piece of work for each input."""

    def __init__(self, request: Request, model: Model) -> None:
        self._model = model
        asked = read_request(request.body)
        self._id = "embd-" + (request.id if request.named else asked.request_id or request.id)
        self._as_floats = asked.encoding_format == "float"
        self._entries: dict[int, msgspec.Raw] = {}
        self.work = []
        for index, message in enumerate(make_inputs(model, asked)):
            message.priority = request.priority
            self.work.append(Embed(index, message, self._take))

    async def finish(self) -> Body:
        tokens = total_usage(self.work).prompt
        body = {
            "id": self._id,
            "object": "list",
            "created": int(time.time()),
            "model": self._model.names[0],
            "data": [self._entries[index] for index in range(len(self.work))],
            "usage": {
                "prompt_tokens": tokens,
                "total_tokens": tokens,
                "completion_tokens": 0,
                "completion_tokens_details": None,
            },
        }
        return Body(msgspec.json.encode(body))

    def close(self) -> None:
        """The work refers back to this reply, and neither should wait for the garbage collector."""
        self.work.clear()

    def _take(self, index: int, embedding: Embedding) -> None:
        """Each entry is encoded as it comes: a large batch at once would stall the other requests."""
        # msgspec writes bytes as base64.
        vector = memoryview(embedding.vector).cast("f").tolist() if self._as_floats else embedding.vector
        entry = {"index": index, "object": "embedding", "embedding": vector}
        self._entries[index] = msgspec.Raw(msgspec.json.encode(entry))
