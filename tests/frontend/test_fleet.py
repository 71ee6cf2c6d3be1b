"""The fleet's decisions, on workers that are only objects."""

import asyncio
import socket

import pytest
from grpc import StatusCode

from tokenyard_api.errors import ApiError, WorkerError
from tokenyard_api.options import FrontendOptions
from tokenyard_frontend.models.library import Library
from tokenyard_frontend.pools import discovery
from tokenyard_frontend.pools.fleet import Fleet
from tokenyard_frontend.pools.job import Job
from tokenyard_frontend.workers.worker import Worker


class Probe(Job):
    replied, can_move, error = False, True, None

    def start(self, worker):
        pass

    def stop(self):
        pass

    def fail(self, error):
        self.error = error


def fleet_of(*fingerprints, **options):
    options = FrontendOptions(served_name="m", **options)
    fleet = Fleet(options, Library(None))
    workers = [Worker("", options, Library(None), fleet) for _ in fingerprints]
    for worker, fingerprint in zip(workers, fingerprints, strict=True):
        worker.serves, worker.state.max_running = {fingerprint: ""}, 1
    fleet.dispatcher.workers_changed(workers)
    return fleet


async def test_an_engine_that_is_tried_again_after_its_death_has_died_once():
    pool, job = fleet_of("f").dispatcher, Probe("f", 0)
    pool.submit(job)
    for instance in ("first", "first", "second"):
        assert job.error is None
        while not job.worker:
            await asyncio.sleep(0.01)
        job.instance = instance
        pool.retry(job, WorkerError(StatusCode.ABORTED, "The engine died."))
    assert "Two engines failed" in job.error.message


async def test_room_on_a_worker_that_lacks_the_adapter_does_not_lift_the_bound():
    fleet = fleet_of("adapter", "base", queue=3)
    for _ in range(2 + 3):
        fleet.check_room()
        fleet.dispatcher.submit(Probe("adapter", 0))
    with pytest.raises(ApiError, match="3 requests wait"):
        fleet.check_room()


async def test_a_new_frontend_is_not_ready_until_dns_has_answered(monkeypatch):
    answers, asked = [None, set()], asyncio.Queue()

    async def resolve(_):
        asked.put_nowait(fleet.settled)
        return answers.pop(0) if answers else set()

    monkeypatch.setattr(discovery, "resolve", resolve)
    monkeypatch.setattr("tokenyard_frontend.pools.fleet._TICK", 0.01)
    fleet = fleet_of(workers=("chat-workers:9000",))
    running = asyncio.create_task(fleet.run())
    assert [await asked.get() for _ in range(3)] == [False, False, True]
    running.cancel()


@pytest.mark.parametrize(
    ("answer", "addresses"),
    [
        (["fd00::1", "fd00::2"], {"[fd00::1]:9000", "[fd00::2]:9000"}),
        (["fd00::1", "10.0.0.1"], {"10.0.0.1:9000"}),
        (socket.gaierror(socket.EAI_NONAME, ""), set()),
        (socket.gaierror(socket.EAI_AGAIN, ""), None),
    ],
)
async def test_each_pod_has_one_address_and_silence_is_not_emptiness(monkeypatch, answer, addresses):
    def getaddrinfo(*_):
        if isinstance(answer, Exception):
            raise answer
        return [(0, 0, 0, "", (ip, 9000)) for ip in answer]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    assert await discovery.resolve("chat-workers:9000") == addresses
