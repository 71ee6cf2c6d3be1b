"""The CPU that routing takes for one request, in the frontend and in the sidecar."""

import random
import time

import msgspec

from tokenyard_api import prefixes
from tokenyard_api.options import FrontendOptions
from tokenyard_api.stubs.link_pb2 import CacheChange, ModelCard, Start
from tokenyard_frontend.execution.legs import OneToken
from tokenyard_frontend.models.library import Library
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.pools import routing
from tokenyard_frontend.pools.fleet import Fleet
from tokenyard_frontend.workers.worker import Worker
from tokenyard_worker.sidecar.cache.events import decode_batch
from tokenyard_worker.sidecar.cache.mirror import Mirror

WORKERS, REQUESTS, BLOCK = 100, 2000, 16


def rows() -> list[list[str]]:
    chance, result = random.Random(0), []
    # The second is the mean of the chats.
    for length in (1000, 3150):
        shared = chance.choices(range(50_000), k=length // 3)
        prompts = [shared + chance.choices(range(50_000), k=length - len(shared)) for _ in range(REQUESTS)]
        result.append([f"{length:,}", f"{_choosing(prompts, chance):.0f}", f"{_mirroring(prompts):.0f}"])
    return result


def _choosing(prompts: list[list[int]], chance: random.Random) -> float:
    """Every worker has the first third of each prompt, and one has most of the rest."""
    options, library = FrontendOptions(served_name="m"), Library(None)
    fleet, model = Fleet(options, library), Model(ModelCard(fingerprint="f", served_names=["m"]))
    pool, workers = fleet.dispatcher, [Worker("", options, library, fleet) for _ in range(WORKERS)]
    for worker in workers:
        worker.models, worker.serves, worker.bit = {"m": model}, {"f": ""}, pool.caches.join()
        worker.load.add(chance.randrange(28, 36))
    fleet.catalogue.update(workers)
    requests = [OneToken(pool, "f", Start(packed_prompt=prefixes.packed(prompt))) for prompt in prompts]
    for prompt in prompts:
        keys = prefixes.keys(prefixes.packed(prompt[:-400]), prefixes.root("", ""))
        pool.caches.apply(chance.choice(workers).bit, CacheChange(stored=keys))
    began = time.process_time()
    for request in requests:
        fleet.catalogue.find("m")
        routing.choose(workers, request)
    return (time.process_time() - began) * 1e6 / REQUESTS


def _mirroring(prompts: list[list[int]]) -> float:
    """Each prompt is stored whole, and pushes another out."""
    mirror, payloads, blocks = Mirror(), [], len(prompts[0]) // BLOCK
    for number, prompt in enumerate(prompts):
        hashes, old = (list(range(n * blocks, (n + 1) * blocks)) for n in (number, number - 100))
        stored = {"type": "BlockStored", "block_size": BLOCK, "token_ids": prompt[: blocks * BLOCK]}
        events = [stored | {"block_hashes": hashes}, {"type": "BlockRemoved", "block_hashes": old}]
        payloads.append(msgspec.msgpack.encode([0.0, events]))
    began = time.process_time()
    with mirror.watched():
        for payload in payloads:
            for event in decode_batch(payload).events:
                mirror.apply(event)
    return (time.process_time() - began) * 1e6 / REQUESTS
