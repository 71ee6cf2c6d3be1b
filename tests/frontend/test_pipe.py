"""The port that carries tokens without gRPC."""

import asyncio
from contextlib import closing

import pytest

from tests.support.chaos import Cable
from tests.support.tls import new_identity, write_identity
from tokenyard_api.pipes import Pipe


async def test_only_a_holder_of_the_certificate_gets_in_and_a_new_one_is_taken_up(yard, mock, tmp_path):
    ours, theirs = new_identity(), new_identity()
    served = write_identity(tmp_path / "served", ours)
    sidecar = yard.worker(mock, engine_server="mock", link_tls=served).wait_for("Ready")

    async def admitted(identity):
        folder = identity and write_identity(tmp_path / "caller", identity)
        try:
            with closing(pipe := await Pipe.dial("127.0.0.1", sidecar.options.pipe_port, folder)):
                await pipe.write(b"")
                return await pipe.read() == b""
        except OSError:
            return False

    stranger, misled = (
        theirs._replace(authorities=ours.authorities),
        ours._replace(authorities=theirs.authorities),
    )
    assert [await admitted(each) for each in (ours, stranger, misled, None)] == [True, False, False, False]
    write_identity(tmp_path / "served", theirs)
    assert [await admitted(each) for each in (ours, theirs)] == [False, True]


@pytest.mark.parametrize("reachable", [True, False])
async def test_tokens_go_over_grpc_only_if_it_cannot_be_reached(yard, mock_worker, link_tls, reachable):
    options = mock_worker.options
    cable = Cable(options.link_port, *[options.pipe_port] * reachable)
    async with cable:
        frontend = await asyncio.to_thread(yard.frontend(cable, link_tls=link_tls).wait_for_workers)
        assert (await asyncio.to_thread(frontend.complete, "Hi")).is_success
    assert ("over gRPC" in frontend.output()) != reachable
