"""Sends each image to an encoder, and says what the next worker gets in its place."""

import asyncio
import hashlib
from typing import NamedTuple

import msgspec

from tokenyard_api.stubs.link_pb2 import HttpRequest
from tokenyard_frontend import metrics
from tokenyard_frontend.execution.one_token import forward_one_token, try_once
from tokenyard_frontend.media.images import Image, Json
from tokenyard_frontend.media.metadata import is_metadata
from tokenyard_frontend.pools.pool import Pool
from tokenyard_frontend.pools.tickets import Lease, Order, Requirement, Ticket
from tokenyard_frontend.request import Request
from tokenyard_frontend.workers.worker import Worker

CHAT = "/v1/chat/completions"
# These change an image's encoding, or whose it is.
_OPTIONS = ("cache_salt", "mm_processor_kwargs", "media_io_kwargs")


class Encoded(NamedTuple):
    """What the encoders made of a request's images."""

    # The new content parts, by their images' ids.
    parts: dict[str, Json]
    # Where the encodings are.
    params: Json
    # The instances of the engines that hold them.
    sources: frozenset[str] = frozenset()


class _Encoding(NamedTuple):
    """Where one image's encoding is, and the instance of the engine that holds it."""

    params: Json
    source: str


NOT_ENCODED = Encoded({}, {})


async def encode(pool: Pool, decoder: Lease, request: Request) -> Encoded:
    pool.note_wanted()
    images = {image.id: image for image in request.images}
    requirement = Requirement(decoder.worker.state.fingerprint, partner=decoder.worker)
    encoders = list(filter(requirement.fits, pool.ready))
    if not encoders:
        metrics.ENCODES.labels("unavailable").inc(len(images))
        return NOT_ENCODED
    order = Order(request.priority, decoder.owner)
    tickets = [Ticket(requirement._replace(only=_encoder_for(name, encoders)), order) for name in images]
    attempts = (
        _encode_one(pool, decoder, ticket, image, request)
        for ticket, image in zip(tickets, images.values(), strict=True)
    )
    encodings = dict(zip(images, await asyncio.gather(*attempts), strict=True))
    params = {name: entry for each in encodings.values() if each for name, entry in each.params.items()}
    metadata = {name: _metadata(each.params) if each else {} for name, each in encodings.items()}
    # vLLM takes images or placeholders, not both. With an image, it still fetches the encoding if it can.
    if all(metadata.values()):
        parts = {n: {"type": "image_embeds", "image_embeds": m, "uuid": n} for n, m in metadata.items()}
    else:
        parts = {name: _named(image) for name, image in images.items()}
    return Encoded(parts, params, frozenset(each.source for each in encodings.values() if each))


def _encoder_for(image: str, encoders: list[Worker]) -> Worker:
    """Every frontend picks the same encoder for an image, and a new encoder moves only its own share."""
    return max(encoders, key=lambda encoder: hashlib.sha256(f"{image} {encoder.address}".encode()).digest())


async def _encode_one(
    pool: Pool, decoder: Lease, ticket: Ticket, image: Image, request: Request
) -> _Encoding | None:
    """It is tried once, because the decoding worker can do without it."""
    encoding = None
    if lease := await pool.lease(ticket):
        body = {"messages": [{"role": "user", "content": [_named(image)]}], "max_tokens": 1}
        body |= {name: request.body[name] for name in _OPTIONS if name in request.body}

        async def compute(source: Lease) -> Json:
            message = HttpRequest(method="POST", path=CHAT, body=msgspec.json.encode(body))
            return await forward_one_token(message, request.priority, source)

        if params := await try_once(decoder, lease, compute):
            encoding = _Encoding(params, lease.instance)
    metrics.ENCODES.labels("encoded" if encoding else "failed").inc()
    return encoding


def _named(image: Image) -> Json:
    return {"type": "image_url", "image_url": {"url": image.url}, "uuid": image.id}


def _metadata(params: Json) -> Json:
    if len(params) != 1:
        return {}
    (entry,) = params.values()
    flat = {
        name: [number for row in rows for number in (row if isinstance(row, list) else [row])]
        for name, rows in entry.get("metadata", {}).items()
    }
    return flat if all(map(is_metadata, flat.values())) else {}
