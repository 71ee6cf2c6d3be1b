"""What a worker is sent when an encoder's transfers fail. Stand-ins make them fail at will."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import make_mocked_request
from grpc import StatusCode

from tests.support.pools import image_part, picture
from tokenyard_api.errors import WorkerError
from tokenyard_api.options import FrontendOptions
from tokenyard_api.stubs.link_pb2 import HttpReply, HttpRequest, WorkerState
from tokenyard_frontend.execution.encode import CHAT
from tokenyard_frontend.execution.exchange import StagedExchange
from tokenyard_frontend.execution.legs import transfer_fault
from tokenyard_frontend.media import images
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.server.call import Call
from tokenyard_frontend.workers.load import Load
from tokenyard_frontend.workers.pairing import Pairing

GRID = {"image_grid_thw": [[1, 6, 8]]}


class Answer:
    def __init__(self, body):
        self.body = body

    async def __aiter__(self):
        if self.body is None:
            raise WorkerError(StatusCode.DATA_LOSS, "The transfer failed.")
        yield HttpReply(status=200, body=json.dumps(self.body).encode())

    def cancel(self):
        pass


class StandIn:
    room, bit = 1, 0

    def __init__(self, pool, answer, priority=True):
        able = {"encoder_transfer": "same", "priority": priority}
        self.state = WorkerState(name=pool, pool=pool, instance=pool, fingerprint="f", capabilities=able)
        self.address, self.serves, self.jobs = pool, {"f": ""}, set()
        self.load, self.pairing, self.answer, self.requests = Load(), Pairing(), answer, []

    def bulk(self):
        return SimpleNamespace(Forward=self.forward)

    def forward(self, request):
        self.requests.append(request)
        return Answer(self.answer(request))

    def got(self):
        """For each request: the form of its image, and whether it names an encoding to fetch."""
        parts = (json.loads(request.body)["messages"][0]["content"][0] for request in self.requests)
        return [(part["type"], bool(r.transfer)) for part, r in zip(parts, self.requests, strict=True)]


def pair(losses=0, metadata=GRID, **encoder):
    left = iter(range(losses))
    return (
        StandIn("encode", lambda _: {"ec_transfer_params": {"id": {"metadata": metadata}}}, **encoder),
        StandIn("workers", lambda r: None if r.transfer and next(left, None) is not None else "the answer"),
    )


def ask(encoder, worker, **more):
    async def run():
        dispatcher = Dispatcher(0, None)
        dispatcher.ready, dispatcher.helpers["encode"] = [worker], Dispatcher(0, None)
        dispatcher.helpers["encode"].ready = [encoder]
        body = {"messages": [{"role": "user", "content": [image_part(picture("red"))]}], **more}
        call = Call(make_mocked_request("POST", CHAT), body=body)
        options = FrontendOptions(served_name="m", workers=("unused:1",))
        call.images, raw = await images.admit(body, json.dumps(body).encode(), options)
        exchange = StagedExchange(dispatcher, "f", HttpRequest(path=CHAT, body=raw), call)
        return [reply.body async for reply in exchange.replies()]

    assert asyncio.run(run()) == [b'"the answer"']


PLACEHOLDER, IMAGE = ("image_embeds", True), ("image_url", False)


@pytest.mark.parametrize(
    ("losses", "sent"), [(0, [PLACEHOLDER]), (1, [PLACEHOLDER] * 2), (2, [PLACEHOLDER] * 2 + [IMAGE])]
)
def test_after_a_lost_encoding_it_is_made_again_and_after_two_the_worker_gets_the_image(losses, sent):
    encoder, worker = pair(losses)
    ask(encoder, worker)
    assert (worker.got(), len(encoder.requests)) == (sent, sent.count(PLACEHOLDER))
    assert transfer_fault(encoder, [worker]) == ""


def test_an_encoder_whose_transfers_keep_failing_is_named_and_spared():
    encoder, worker = pair(losses=100)
    for _ in range(3):
        ask(encoder, worker)
    assert len(encoder.requests) == 3
    assert transfer_fault(encoder, [worker]) == "Its transfers to workers keep failing"


def test_without_metadata_the_worker_gets_the_image_and_can_still_fetch_its_encoding():
    encoder, worker = pair(metadata={})
    ask(encoder, worker)
    assert worker.got() == [("image_url", True)]


@pytest.mark.parametrize("orders", [True, False])
def test_an_encoder_gets_the_priority_if_it_orders_by_it(orders):
    encoder, worker = pair(priority=orders)
    ask(encoder, worker, priority=-3)
    assert encoder.requests[0].headers.get("x-vllm-priority") == ("-3" if orders else None)
