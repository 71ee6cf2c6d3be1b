"""Many requests at once, with workers that fail or are too few."""

import asyncio
from collections import Counter

import aiohttp
import pytest

from tests.support.chaos import FAULTS, Chaos
from tokenyard_worker.mock.model import Model


@pytest.mark.load
async def test_no_request_fails_or_changes_in_a_run_of_chaos(yard):
    chaos = Chaos(yard, seed=1)
    await chaos.run(10_000)
    assert not chaos.wrong[:3]
    assert chaos.inflicted.keys() == set(FAULTS)
    assert chaos.frontend.metric("tokenyard_failovers_total") > 20
    assert chaos.frontend.metric("tokenyard_requests_total", status="200") == 10_000


async def test_at_ten_times_capacity_accepted_requests_finish_and_the_rest_get_429(yard):
    worker = yard.mock_worker("--step-ms=20", "--max-num-seqs=8")
    frontend = yard.frontend(worker, queue=9).wait_for_workers()
    # Ten at the worker, and nine in the queue.
    capacity, answer = 19, Model().expected_text("Hi", 16).rstrip("\ufffd")

    async def ask(session):
        async with session.post("/v1/completions", json={"prompt": "Hi"}) as response:
            reply = await response.json()
        return response.status, response.headers.get("Retry-After") or reply["choices"][0]["text"]

    async with aiohttp.ClientSession(frontend.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        for _ in range(3):
            outcomes = Counter(await asyncio.gather(*(ask(session) for _ in range(10 * capacity))))
            assert outcomes.keys() == {(200, answer), (429, "1")}
            assert outcomes[200, answer] >= capacity
        assert await ask(session) == (200, answer)
    report = frontend.report()
    assert (report.running, report.queued) == (0, 0)
