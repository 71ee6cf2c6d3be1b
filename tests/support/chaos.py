"""Streams requests at mock workers while one after another is killed, frozen, cut off or drained."""

import asyncio
import json
import random
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp

from tests.support.cables import Cable
from tests.support.engines import launch_mock
from tests.support.sidecars import Sidecar
from tokenyard_worker.mock.model import Model

FAULTS = ("kill engine", "kill sidecar", "freeze", "cut link", "drain")
_MODEL, _FLAGS = Model(), ("--step-ms=10",)


class Chaos:
    def __init__(self, yard, seed, faults=FAULTS):
        self._yard, self._chance, self._faults = yard, random.Random(seed), faults
        self._workers = [yard.mock_worker(*_FLAGS, sidecar={"drain_timeout": 0.1}) for _ in range(3)]
        self._cables = [Cable(w.options.link_port, w.options.pipe_port) for w in self._workers]
        self.frontend = yard.frontend(*self._cables, worker_silence=3, wait_for_worker=120)
        self.inflicted, self.wrong = Counter(), []
        # The longest pause in any stream that was open during each fault, by kind.
        self.pauses = {fault: [] for fault in faults}
        self._present = SimpleNamespace(longest=0.0)

    async def run(self, requests, concurrency=48):
        bodies = iter([self._body(number) for number in range(requests)])
        async with aiohttp.ClientSession(self.frontend.url) as session, AsyncExitStack() as cables:
            for cable in self._cables:
                await cables.enter_async_context(cable)
            await asyncio.to_thread(self.frontend.wait_for_workers)
            clients = asyncio.gather(*(self._client(session, bodies) for _ in range(concurrency)))
            while not clients.done():
                for fault in self._chance.sample(self._faults, len(self._faults)):
                    await asyncio.sleep(self._chance.uniform(0.2, 0.6))
                    if not clients.done():
                        await self._inflict(fault, self._chance.randrange(len(self._workers)))
            await clients

    def _body(self, number):
        pick = self._chance.choice
        body = {"prompt": f"Request {number}", "max_tokens": pick(range(4, 24)), "seed": number}
        body |= {"n": pick([1, 1, 1, 2]), "stream": pick([True, True, False]), "stop": pick([None, "a\0"])}
        return body | ({"stream_options": {"include_usage": True}} if body["stream"] else {})

    async def _client(self, session, bodies):
        for body in bodies:
            async with session.post("/v1/completions", json=body) as response:
                content, heard = b"", None
                async for data in response.content.iter_any():
                    content, before, heard = content + data, heard, time.monotonic()
                    self._present.longest = max(self._present.longest, heard - (before or heard))
            if response.status != 200 or _read(body, content) != _expected(body):
                self.wrong.append((body, content))

    async def _inflict(self, fault, at):
        worker = self._workers[at]
        self._present = present = SimpleNamespace(longest=0.0)
        if fault == "freeze":
            worker.signal_all(signal.SIGSTOP)
        elif fault == "cut link":
            self._cables[at].cut()
        elif fault == "drain":
            await asyncio.to_thread(worker.drain)
        else:
            (worker.engine if fault == "kill engine" else worker).kill()
        if fault != "cut link":
            await asyncio.to_thread(self.frontend.wait_for_workers, len(self._workers) - 1)
        await asyncio.sleep(1)
        self.inflicted[fault] += 1
        self.pauses[fault].append(present.longest)
        self._mend(fault, at)
        await asyncio.to_thread(self.frontend.wait_for_workers)

    def _mend(self, fault, at):
        worker, yard = self._workers[at], self._yard
        if fault == "freeze":
            worker.signal_all(signal.SIGCONT)
        elif fault == "kill sidecar":
            kept = ("engine_server", "drain_timeout", "link_port", "pipe_port")
            options = {name: getattr(worker.options, name) for name in kept}
            self._workers[at] = yard.enter_context(Sidecar(yard.folder, worker.engine.address, **options))
            self._workers[at].engine = worker.engine
        elif fault != "cut link":
            worker.engine.kill()
            worker.engine = yard.enter_context(
                launch_mock(yard.folder, *_FLAGS, listen=worker.engine.address)
            )


def _expected(body):
    seeds = range(body["seed"], body["seed"] + body["n"])
    texts = [_MODEL.expected_text(body["prompt"], body["max_tokens"], seed) for seed in seeds]
    return [text.rstrip("\ufffd") for text in texts], body["n"] * body["max_tokens"]


def _read(body, content):
    """The texts, and the number of tokens."""
    parts = content.split(b"\n\n")[:-2] if body["stream"] else [content]
    chunks, texts = [json.loads(part.removeprefix(b"data: ")) for part in parts], [""] * body["n"]
    for choice in (choice for chunk in chunks for choice in chunk.get("choices", ())):
        texts[choice["index"]] += choice["text"]
    return texts, chunks[-1].get("usage", {}).get("completion_tokens")
