"""The link, as a frontend sees it through a sidecar."""

import json

import pytest
from grpc import StatusCode

from tests.conformance.frontend import Frontend
from tests.conformance.messages import ENDLESS, PROMPT, TIMEOUT, only, request
from tests.support.processes import eventually
from tokenyard_api.stubs.inference_pb2 import FinishInfo
from tokenyard_api.stubs.inference_pb2_grpc import InferenceStub
from tokenyard_api.stubs.link_pb2 import DescribeRequest, Start
from tokenyard_api.stubs.link_pb2_grpc import LinkStub
from tokenyard_frontend.dialects.samples import sample_ids
from tokenyard_frontend.models.library import Library


@pytest.fixture
def link(sidecar):
    with sidecar.channel() as channel:
        yield LinkStub(channel)


@pytest.fixture
def frontend(link):
    with Frontend(link) as frontend:
        yield frontend


def is_idle(sidecar):
    report = sidecar.report()
    return report.running == report.waiting == sidecar.metric("vllm:num_requests_running") == 0


def test_the_card_reproduces_the_engines_ids(sidecar, link):
    card, report = link.Describe(DescribeRequest(), timeout=TIMEOUT), sidecar.report()
    assert card.fingerprint == report.fingerprint != ""
    assert (card.served_names, card.content_format, card.engine_tokenizes) == (["m"], "string", "")
    assert report.capabilities.tasks == ["generate"]

    assert Library(sample_ids).load(card).engine_tokenizes == ""
    assert {"messages", "prompt"} <= {key for sample in card.samples for key in json.loads(sample.request)}


def test_streams_share_a_call_and_get_the_servers_own_tokens(frontend, channel):
    expected = InferenceStub(channel).Generate(request(), timeout=TIMEOUT).outputs.token_ids
    named = request(request_id="same")
    streamed, whole, other = frontend.run(
        Start(stream=0, request=named),
        Start(stream=1, request=named, final_only=True),
        Start(stream=2**32 - 1, request=request(2, decoding=only(70), response={"output_token_ids": False})),
    )

    assert (streamed.token_ids, whole.token_ids, other.token_ids) == (expected, expected, [70, 70])
    assert frontend.messages[1] == 1
    for outputs in (streamed, whole):
        assert (outputs.finish_info.finish_reason, outputs.finish_info.num_output_tokens) == (
            FinishInfo.LENGTH,
            4,
        )
        assert outputs.text == ""


def test_logprobs_accompany_every_token(frontend):
    response = {"output_logprobs": True, "output_candidates": {"top_n": 2}, "prompt_logprobs": True}
    (outputs,) = frontend.run(Start(request=request(3, response=response)))
    assert len(outputs.token_ids) == len(outputs.logprobs) == len(outputs.candidate_tokens) == 3
    assert len(frontend.replies[0].prompt_info.logprobs) == len(PROMPT)


@pytest.mark.parametrize("cut", [1, 3, 4])
def test_a_stream_continues_after_what_was_sent(frontend, cut):
    (whole,) = frontend.run(Start(stream=1, request=request()))
    (rest,) = frontend.run(Start(stream=2, request=request(), sent=whole.token_ids[:cut]))
    assert rest.token_ids == whole.token_ids[cut:]
    assert (rest.finish_info.finish_reason, rest.finish_info.num_output_tokens) == (FinishInfo.LENGTH, 4)


def test_what_was_sent_counts_towards_the_minimum(frontend):
    stopping = {"stop_token_ids": [70], "min_new_tokens": 2}
    start = Start(request=request(decoding={"logit_bias": {"70": 100}}, stopping=stopping), sent=[71, 72])
    (rest,) = frontend.run(start)
    assert (rest.token_ids, rest.finish_info.stop_token_id) == ([70], 70)


def test_a_bad_start_fails_alone(frontend):
    *_, good = frontend.run(
        Start(stream=1, request=request(temperature=-1)),
        Start(stream=2, request=request(token_ids={"ids": []})),
        Start(stream=3, request=request(1)),
    )
    codes = {stream: error.code for stream, error in frontend.errors.items()}
    assert codes == dict.fromkeys([1, 2], StatusCode.INVALID_ARGUMENT.value[0])
    assert "temperature" in frontend.errors[1].message
    assert len(good.token_ids) == 1


def test_native_json_with_typed_equivalents_always_works(frontend):
    (outputs,) = frontend.run(Start(request=request(), native_sampling=b'{"max_tokens": 2, "logprobs": 1}'))
    assert len(outputs.token_ids) == len(outputs.logprobs) == 2


def test_an_abort_frees_the_streams_place_and_gets_no_reply(frontend, sidecar):
    frontend.send(
        Start(stream=1, request=request(ENDLESS)), Start(stream=2, request=request()), aborts=[2, 99]
    )
    frontend.read()
    frontend.send(aborts=[1])
    frontend.run(Start(stream=3, request=request(1)))

    eventually(lambda: is_idle(sidecar))
    frontend.run(Start(stream=4, request=request(1)))
    assert frontend.ended == [3, 4]
    assert 2 not in frontend.replies


def test_closing_the_call_frees_its_streams(frontend, sidecar):
    frontend.send(Start(request=request(ENDLESS)))
    frontend.read()
    eventually(lambda: not is_idle(sidecar))
    frontend.close()
    eventually(lambda: is_idle(sidecar))
