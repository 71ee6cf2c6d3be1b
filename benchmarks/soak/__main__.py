"""Sends mixed requests until enough of them have been answered and enough faults have passed."""

import argparse
import asyncio
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.serving.report import table
from benchmarks.soak.faults import Deployment
from benchmarks.soak.requests import Case, is_right, make_case, read_chunks
from tests.support.frontends import Yard

CLIENTS = 64


class Soak:
    """The clients, the faults, and their counts."""

    def __init__(self, deployment: Deployment, requests: int, faults: int, seed: int) -> None:
        self._deployment = deployment
        self._wanted_requests = requests
        self._wanted_faults = faults
        self._seed = seed
        self._numbers = count()
        self.outcomes = Counter({"right": 0, "failed": 0, "wrong": 0})
        self.kinds = Counter[str]()
        self.faults = Counter[str]()

    async def run(self) -> None:
        urls = [frontend.url for frontend in self._deployment.frontends]
        async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
            tasks.create_task(asyncio.to_thread(self._cause_faults))
            for number in range(CLIENTS):
                tasks.create_task(self._keep_asking(session, urls[number % len(urls)]))

    def _cause_faults(self) -> None:
        chance = random.Random(self._seed)
        faults = self._deployment.faults()
        deck: list[str] = []
        for _ in range(self._wanted_faults):
            if not deck:
                deck = [name for name, (share, _) in faults.items() for _ in range(share)]
                chance.shuffle(deck)
            time.sleep(chance.uniform(0.2, 0.6))
            name = deck.pop()
            faults[name][1]()
            self._deployment.wait_until_whole()
            self.faults[name] += 1
            if self.faults.total() % 20 == 0:
                print(f"{self.faults.total()} faults, {dict(self.outcomes)}", flush=True)

    async def _keep_asking(self, session: aiohttp.ClientSession, url: str) -> None:
        while self.outcomes.total() < self._wanted_requests or self.faults.total() < self._wanted_faults:
            number = next(self._numbers)
            case = make_case(number, random.Random(f"{self._seed} {number}"))
            outcome, content = await _ask(session, url, case)
            self.outcomes[outcome] += 1
            self.kinds.update(case.kinds())
            if outcome != "right":
                print(f"{outcome}: {case.body} gave {content[-400:]!r}", flush=True)


async def _ask(session: aiohttp.ClientSession, url: str, case: Case) -> tuple[str, bytes]:
    content = b""
    status = 200
    try:
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(case.hangs_up_after),
                session.post(url + case.path, json=case.body) as reply,
            ):
                status = reply.status
                async for data in reply.content.iter_any():
                    content += data
            return _judge(case, status, content, complete=True), content
    except aiohttp.ClientError as error:
        return "failed", repr(error).encode()
    if case.hangs_up_after is None:
        return "failed", b"no end within five minutes"
    return _judge(case, status, content, complete=False) if case.body["stream"] else "right", content


def _judge(case: Case, status: int, content: bytes, complete: bool) -> str:
    if status != 200 or b'data: {"error"' in content:
        return "failed"
    return "right" if is_right(case, read_chunks(case, content), complete) else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000, help="the least number of requests")
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Yard(Path(folder)) as yard:
        deployment = Deployment(yard, random.Random(asked.seed))
        soak = Soak(deployment, asked.requests, asked.faults, asked.seed)
        began = time.monotonic()
        uvloop.run(soak.run())
        seconds = round(time.monotonic() - began)
        frontends = deployment.frontends
        counts = {
            **soak.outcomes,
            **soak.kinds,
            "prefilled": sum(f.metric("tokenyard_prefills_total", outcome="transferred") for f in frontends),
            "moves": sum(f.metric("tokenyard_failovers_total") for f in frontends),
            "errors in the frontends' logs": sum(f.output().count('"level":"error"') for f in frontends),
            **soak.faults,
            "seconds": seconds,
        }
        print(table(["", "Count"], [[name, f"{number:,.0f}"] for name, number in counts.items()]))
        deployment.wait_until_idle()
    if soak.outcomes["failed"] or soak.outcomes["wrong"]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
