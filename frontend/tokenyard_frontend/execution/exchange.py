"""The stages of a request that vLLM's own handlers answer, such as a chat with images."""

from functools import cached_property, partial

import msgspec
from grpc import StatusCode

from tokenyard_api.errors import WorkerError
from tokenyard_api.stubs.link_pb2 import HttpRequest
from tokenyard_frontend import metrics
from tokenyard_frontend.execution import prefill
from tokenyard_frontend.execution.encode import CHAT, Encoded, encode
from tokenyard_frontend.execution.forward import Exchange
from tokenyard_frontend.execution.legs import HttpLeg
from tokenyard_frontend.execution.prefill import FOR_REMOTE_DECODE
from tokenyard_frontend.media.images import Json
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.pools.prefix_index import Hit
from tokenyard_frontend.server.call import Call
from tokenyard_frontend.workers.calls import worker_errors
from tokenyard_frontend.workers.pairing import TOKEN_BYTES, Outline
from tokenyard_frontend.workers.worker import Worker

# The routes that can be prefilled, and the field that limits each one's answer.
_LIMITS = {
    CHAT: "max_tokens",
    "/v1/completions": "max_tokens",
    "/v1/messages": "max_tokens",
    "/v1/responses": "max_output_tokens",
}
_PROMPT = ("tools", "system", "instructions", "messages", "input", "prompt")
_ONLY_FOR_THE_ANSWER = {"max_completion_tokens", "min_tokens", "stop", "stream", "stream_options"}
# Several sequences cannot share one transfer, and only the engine that computes a prompt can score it.
_NOT_FOR_ONE_TRANSFER = ("use_beam_search", "background", "echo")
_AS_SENT = Encoded({}, {})


class StagedExchange(Exchange):
    def __init__(self, dispatcher: Dispatcher, fingerprint: str, request: HttpRequest, call: Call) -> None:
        super().__init__(dispatcher, fingerprint, call.priority, request)
        self._call, self._whole = call, request

    @cached_property
    def _prompt(self) -> Outline:
        """Only the engine knows the tokens, so text is measured in bytes, and any image counts as long."""
        length = 2 * prefill.FEWEST_TOKENS * TOKEN_BYTES
        stand_ins = {image.id: {"": image.id.ljust(length)} for image in self._call.images}
        text = self._json([self._call.body.get(field) for field in _PROMPT], stand_ins)
        return Outline(text, f"{self.fingerprint} {self._call.body.get('cache_salt')}")

    def _decodes(self, worker: Worker) -> bool:
        return bool(worker.state.capabilities.kv_transfer) and self._whole.path in _LIMITS

    def hits(self, workers: list[Worker]) -> list[Hit]:
        if self._whole.path not in _LIMITS:
            return []
        return sorted(((w.pairing.cached_tokens(self._prompt), w.bit) for w in workers), reverse=True)

    def for_client(self, reply: bytes) -> bytes:
        """With the adapter under the name that the client knows."""
        if not self.engine_adapter:
            return reply
        return reply.replace(self.engine_adapter.encode(), self._call.body["model"].encode())

    async def _relay(self, worker: Worker) -> None:
        """After a failed transfer the images are encoded again, and after a second the worker gets them."""
        images = self._call.images
        encodes = bool(images and worker.state.capabilities.encoder_transfer) and self._whole.path == CHAT
        encodes = encodes and all(image.url for image in images)
        prefills = self._decodes(worker) and prefill.wanted(
            self._dispatcher, self, worker, self._prompt.tokens, _one_transfer_serves(self._call.body)
        )
        for with_encoders, with_prefill in ((encodes, prefills), (encodes, False), (False, False)):
            if await self._try(worker, with_encoders, with_prefill):
                break
        else:
            raise WorkerError(StatusCode.INTERNAL, "The engine failed during generation.")
        if worker.bit and self._whole.path in _LIMITS and self.status == 200:
            worker.pairing.remember(self._prompt)

    async def _try(self, worker: Worker, with_encoders: bool, with_prefill: bool) -> bool:
        call, encoded = self._call, _AS_SENT
        if with_encoders:
            encoded = await encode(
                self._dispatcher.helpers["encode"], worker, call.priority, call.images, call.body
            )
        blocks = await self._prefill(worker, encoded) if with_prefill else None
        self.status, lost = 0, False
        try:
            self._request = self._staged(call.body, encoded, blocks and blocks.params, self.engine_adapter)
            with worker_errors():
                await super()._relay(worker)
        except WorkerError as error:
            if not (lost := error.code == StatusCode.DATA_LOSS):
                raise
            metrics.FAILOVERS.labels(error.code.name).inc()
        finally:
            if blocks:
                (blocks.lost if lost else blocks.arrived if self.status == 200 else blocks.release)()
        # Beside a prefill, there is no telling which transfer failed.
        if not blocks and (lost or self.status == 200):
            for source in encoded.sources:
                (worker.pairing.lost_from if lost else worker.pairing.arrived_from)(source)
        return not lost

    async def _prefill(self, worker: Worker, encoded: Encoded) -> prefill.Blocks | None:
        body = {field: value for field, value in self._call.body.items() if field not in _ONLY_FOR_THE_ANSWER}
        request = partial(self._staged, body | {_LIMITS[self._whole.path]: 1}, encoded, FOR_REMOTE_DECODE)
        leg = HttpLeg(self._dispatcher.helpers["prefill"], worker, self.fingerprint, self.order[0], request)
        return await prefill.prefill(self._dispatcher, leg)

    def _staged(self, body: Json, encoded: Encoded, blocks: object, engine_adapter: str) -> HttpRequest:
        given = {"kv_transfer_params": blocks, "ec_transfer_params": encoded.params}
        transfer = {name: params for name, params in given.items() if params}
        if not (transfer or engine_adapter):
            return self._whole
        return HttpRequest(
            method="POST",
            path=self._whole.path,
            headers=self._whole.headers,
            body=self._json(body | {"model": engine_adapter} if engine_adapter else body, encoded.parts),
            transfer=msgspec.json.encode(transfer) if transfer else b"",
        )

    def _json(self, value: object, parts: dict[str, Json]) -> bytes:
        """Of `value`, with other parts in the places of these images."""
        places = [(image.part, dict(image.part), parts[image.id]) for image in self._call.images if parts]
        for place, _, other in places:
            _fill(place, other)
        text = msgspec.json.encode(value)
        for place, own, _ in places:
            _fill(place, own)
        return text


def _fill(place: Json, content: Json) -> None:
    place.clear()
    place.update(content)


def _one_transfer_serves(body: Json) -> bool:
    prompt = body.get("prompt")
    several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    special = body.get("prompt_logprobs") is not None or any(map(body.get, _NOT_FOR_ONE_TRANSFER))
    return not (several or special) and body.get("n") in (None, 1)
