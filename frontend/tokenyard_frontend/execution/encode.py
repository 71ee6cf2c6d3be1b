"""Sends each image to an encoder, and says what the next worker gets in its place."""

import asyncio
import hashlib
from typing import NamedTuple

import msgspec

from tokenyard_api.stubs.link_pb2 import HttpRequest
from tokenyard_frontend import metrics
from tokenyard_frontend.execution.legs import HttpLeg, can_help
from tokenyard_frontend.media.images import Image, Json
from tokenyard_frontend.media.metadata import is_metadata
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.workers.worker import Worker

CHAT = "/v1/chat/completions"
# These change an image's encoding.
_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")


class Encoded(NamedTuple):
    # The new content parts, by their images' ids.
    parts: dict[str, Json]
    # Where the encodings are.
    params: Json
    # The instances of the engines that hold them.
    sources: frozenset[str] = frozenset()


class EncodeLeg(HttpLeg):
    def __init__(self, pool: Dispatcher, partner: Worker, priority: int, image: Image, body: Json) -> None:
        leg = {"messages": [{"role": "user", "content": [_named(image)]}], "max_tokens": 1}
        leg |= {name: body[name] for name in _OPTIONS if name in body}
        request = HttpRequest(method="POST", path=CHAT, body=msgspec.json.encode(leg))
        super().__init__(pool, partner, partner.state.fingerprint, priority, lambda _: request)
        self._image = image.id

    def fits(self, worker: Worker) -> bool:
        """Every frontend picks the same encoder for an image, and a new encoder moves only its own share."""
        able = (encoder for encoder in self._dispatcher.ready if can_help(encoder, self.partner))
        return worker is max(able, key=self._weight, default=None)

    def _weight(self, encoder: Worker) -> bytes:
        return hashlib.sha256(f"{self._image} {encoder.address}".encode()).digest()


async def encode(pool: Dispatcher, worker: Worker, priority: int, images: list[Image], body: Json) -> Encoded:
    distinct = {image.id: image for image in images}
    if not any(can_help(encoder, worker) for encoder in pool.ready):
        metrics.ENCODES.labels("unavailable").inc(len(distinct))
        return Encoded({}, {})
    legs = [EncodeLeg(pool, worker, priority, image, body) for image in distinct.values()]
    results: list[Json] = [result or {} for result in await asyncio.gather(*(leg.transfer() for leg in legs))]
    for result in results:
        metrics.ENCODES.labels("encoded" if result else "failed").inc()
    params = {name: entry for result in results for name, entry in result.items()}
    metadata = dict(zip(distinct, map(_metadata, results), strict=True))
    # vLLM takes images or placeholders, not both. With an image, it still fetches the encoding if it can.
    if all(metadata.values()):
        parts = {n: {"type": "image_embeds", "image_embeds": m, "uuid": n} for n, m in metadata.items()}
    else:
        parts = {name: _named(image) for name, image in distinct.items()}
    sources = (leg.instance for leg, result in zip(legs, results, strict=True) if result)
    return Encoded(parts, params, frozenset(sources))


def _named(image: Image) -> Json:
    return {"type": "image_url", "image_url": {"url": image.url}, "uuid": image.id}


def _metadata(result: Json) -> Json:
    if len(result) != 1:
        return {}
    (entry,) = result.values()
    flat = {
        name: [number for row in rows for number in (row if isinstance(row, list) else [row])]
        for name, rows in entry.get("metadata", {}).items()
    }
    return flat if all(map(is_metadata, flat.values())) else {}
