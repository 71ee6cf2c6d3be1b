"""Finding workers through DNS."""

import asyncio
import errno
import socket

import pytest

from tests.support.fleets import new_fleet
from tokenyard_frontend.pools import discovery


async def test_a_new_frontend_is_not_ready_until_dns_has_answered(monkeypatch):
    answers, asked = [None, set()], asyncio.Queue()

    async def resolve(_):
        asked.put_nowait(fleet.settled)
        return answers.pop(0) if answers else set()

    monkeypatch.setattr(discovery, "resolve", resolve)
    monkeypatch.setattr("tokenyard_frontend.pools.fleet._TICK", 0.01)
    fleet = new_fleet(workers=("chat-workers:9000",))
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
        (OSError(errno.EMFILE, "Too many open files"), None),
    ],
)
async def test_each_pod_has_one_address_and_silence_is_not_emptiness(monkeypatch, answer, addresses):
    def getaddrinfo(*_):
        if isinstance(answer, Exception):
            raise answer
        return [(0, 0, 0, "", (ip, 9000)) for ip in answer]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    assert await discovery.resolve("chat-workers:9000") == addresses
