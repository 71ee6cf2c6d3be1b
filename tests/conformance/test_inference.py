"""vLLM's own protocol, as any client of it sees an engine server."""

import uuid

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.conformance.messages import ENDLESS, PROMPT, TIMEOUT, only, request
from tokenyard_api.stubs import PROTO_VERSION, VLLM_VERSION, control_pb2
from tokenyard_api.stubs.control_pb2_grpc import ControlStub
from tokenyard_api.stubs.inference_pb2 import FinishInfo
from tokenyard_api.stubs.inference_pb2_grpc import InferenceStub


@pytest.fixture
def generate(channel):
    return lambda *args, **fields: InferenceStub(channel).Generate(request(*args, **fields), timeout=TIMEOUT)


@pytest.fixture
def stream(channel):
    call = InferenceStub(channel).GenerateStream
    return lambda *args, **fields: call(request(*args, **fields), timeout=TIMEOUT)


@pytest.fixture
def control(channel):
    return ControlStub(channel)


def test_the_server_describes_itself(control):
    server = control.GetServerInfo(control_pb2.GetServerInfoRequest())
    model = control.GetModelInfo(control_pb2.GetModelInfoRequest())

    assert (server.engine_version, server.api_version) == (VLLM_VERSION, "vllm")
    assert server.proto_version == PROTO_VERSION
    assert server.instance_id and server.max_model_len and server.max_running_requests
    assert server.kv_block_size and server.total_kv_blocks and server.max_batched_tokens
    assert (server.parallelism.tensor_parallel_size, server.parallelism.data_parallel_size) == (1, 1)
    assert model.served_model_name == "m"
    assert model.supports_text_input and model.supports_token_ids_input
    assert not (model.supports_lora or model.supports_multimodal)


@pytest.mark.parametrize("service", ["", "vllm.Inference", "vllm.Control", "liveness", "readiness"])
def test_health_is_served(channel, service):
    assert (
        HealthStub(channel).Check(HealthCheckRequest(service=service)).status == HealthCheckResponse.SERVING
    )


def test_a_stream_is_the_prompt_and_then_deltas_of_the_whole_answer(generate, stream):
    whole = generate(response={"prompt_token_ids": True})
    first, *deltas = stream(response={"prompt_token_ids": True})

    assert first.prompt_info == whole.prompt_info and not first.HasField("outputs")
    assert (whole.prompt_info.num_prompt_tokens, whole.prompt_info.token_ids) == (len(PROMPT), PROMPT)
    assert not any(delta.HasField("prompt_info") for delta in deltas)
    assert [token for delta in deltas for token in delta.outputs.token_ids] == whole.outputs.token_ids
    assert "".join(delta.outputs.text for delta in deltas) == whole.outputs.text != ""
    assert sum(delta.outputs.num_tokens for delta in deltas) == whole.outputs.num_tokens == 4
    assert not any(delta.outputs.HasField("finish_info") for delta in deltas[:-1])
    for finish in (whole.outputs.finish_info, deltas[-1].outputs.finish_info):
        assert (finish.finish_reason, finish.num_output_tokens) == (FinishInfo.LENGTH, 4)
        assert finish.HasField("num_cached_tokens")


def test_text_and_ids_come_only_when_asked_for(generate):
    reply = generate(1, response={"output_text": False, "output_token_ids": False})
    assert (reply.outputs.text, reply.outputs.token_ids, reply.outputs.num_tokens) == ("", [], 1)
    assert not (reply.prompt_info.token_ids or reply.outputs.logprobs)


def test_a_text_prompt_gives_the_answer_of_its_ids(generate):
    by_text = generate(2, token_ids=None, text="The sky is", response={"prompt_token_ids": True})
    by_ids = generate(2, token_ids={"ids": list(by_text.prompt_info.token_ids)})
    assert by_ids.outputs.token_ids == by_text.outputs.token_ids


def test_truncation_keeps_the_end_of_the_prompt(generate):
    reply = generate(1, truncate_prompt_tokens=3, response={"prompt_token_ids": True})
    assert reply.prompt_info.token_ids == PROMPT[-3:]


def test_a_seed_of_zero_is_a_seed(generate):
    def sample(seed):
        return generate(temperature=1.5, sampling={"seed": seed, "top_k": 0}).outputs.token_ids

    assert sample(0) == sample(0) != sample(1)


@pytest.mark.parametrize("decoding", [only(70), {"logit_bias": {"70": 100}}], ids=["allowed", "bias"])
def test_tokens_can_be_steered(generate, decoding):
    assert generate(2, decoding=decoding).outputs.token_ids == [70, 70]


def test_a_bad_word_is_avoided(generate):
    usual = list(generate(1).outputs.token_ids)
    assert generate(1, decoding={"bad_words_token_ids": [{"ids": usual}]}).outputs.token_ids != usual


def test_a_stop_token_is_returned_and_named(generate):
    outputs = generate(decoding=only(70), stopping={"stop_token_ids": [70]}).outputs
    assert outputs.token_ids == [70]
    assert (outputs.finish_info.finish_reason, outputs.finish_info.stop_token_id) == (FinishInfo.STOP, 70)


def test_a_stop_token_waits_for_the_minimum(generate):
    stopping = {"stop_token_ids": [70], "min_new_tokens": 2}
    tokens = generate(decoding={"logit_bias": {"70": 100}}, stopping=stopping).outputs.token_ids
    assert (len(tokens), list(tokens).index(70)) == (3, 2)


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_ends_the_text(generate, include):
    stop = generate(2, decoding=only(70)).outputs.text
    stopping = {"stop_strings": [stop], "include_stop_strings": include}
    outputs = generate(30, decoding=only(70), stopping=stopping).outputs

    assert outputs.text == (stop if include else "")
    assert (outputs.finish_info.finish_reason, outputs.finish_info.stop_string) == (FinishInfo.STOP, stop)


def test_logprobs_come_with_the_best_candidates(generate):
    outputs = generate(2, response={"output_logprobs": True, "output_candidates": {"top_n": 3}}).outputs

    assert outputs.ranks == [1, 1]
    for token, logprob, candidates in zip(
        outputs.token_ids, outputs.logprobs, outputs.candidate_tokens, strict=True
    ):
        assert [candidate.rank for candidate in candidates.tokens] == [1, 2, 3]
        assert (candidates.tokens[0].id, candidates.tokens[0].logprob) == (token, logprob)
        assert 0 >= logprob >= candidates.tokens[1].logprob >= candidates.tokens[2].logprob


@pytest.mark.parametrize("chosen", [[], [71, 70]], ids=["none", "two"])
def test_candidates_can_be_chosen(generate, chosen):
    response = {"output_logprobs": True, "output_candidates": {"token_ids": {"ids": chosen}}}
    outputs = generate(1, response=response).outputs
    assert len(outputs.logprobs) == 1
    assert [candidate.id for candidate in outputs.candidate_tokens[0].tokens] == chosen


def test_prompt_logprobs_leave_the_first_position_empty(generate):
    info = generate(1, response={"prompt_logprobs": True, "prompt_candidates": {"top_n": 2}}).prompt_info
    assert (info.logprobs[0], info.ranks[0]) == (0, 0)
    assert all(logprob < 0 for logprob in info.logprobs[1:]) and len(info.logprobs) == len(PROMPT)
    assert [len(position.tokens) for position in info.candidate_tokens] == [0] + [2] * (len(PROMPT) - 1)


def test_the_prefix_cache_is_reported_salted_and_bypassed(generate, control):
    block = control.GetServerInfo(control_pb2.GetServerInfoRequest()).kv_block_size
    salt = uuid.uuid4().hex

    def cached(**kv):
        reply = generate(1, token_ids={"ids": [70] * (block + 1)}, kv={"cache_salt": salt} | kv)
        return reply.outputs.finish_info.num_cached_tokens

    assert [cached(), cached(), cached(bypass_prefix_cache=True)] == [0, block, 0]


def test_an_aborted_request_finishes_as_aborted(stream, control):
    replies = stream(ENDLESS, request_id="doomed")
    next(replies), next(replies)
    control.Abort(control_pb2.AbortRequest(request_ids=["doomed", "unknown"]))
    assert [*replies][-1].outputs.finish_info.finish_reason == FinishInfo.ABORTED


INVALID = {
    "no prompt": {"token_ids": None},
    "an empty prompt": {"token_ids": {"ids": []}},
    "a prompt beyond the context": {"token_ids": {"ids": [70] * 9000}},
    "a prompt outside the vocabulary": {"token_ids": {"ids": [2**31 - 1]}},
    "a bias outside the vocabulary": {"decoding": {"logit_bias": {str(2**31 - 1): 1}}},
    "an allowed token outside the vocabulary": {"decoding": only(2**31 - 1)},
    "several sequences": {"sampling": {"num_sequences": 2}},
    "a negative temperature": {"temperature": -1},
    "a top_p of zero": {"temperature": 1, "sampling": {"top_p": 0}},
    "a min_p above one": {"temperature": 1, "sampling": {"min_p": 2}},
    "a penalty above two": {"decoding": {"presence_penalty": 3}},
    "a minimum above the maximum": {"stopping": {"min_new_tokens": 5}},
    "stop strings without text": {"stopping": {"stop_strings": ["x"]}, "response": {"output_text": False}},
    "too many logprobs": {"response": {"output_logprobs": True, "output_candidates": {"top_n": 21}}},
    "chosen prompt candidates": {
        "response": {"prompt_logprobs": True, "prompt_candidates": {"token_ids": {"ids": [70]}}}
    },
    "a schema that is not JSON": {"decoding": {"structured_output": {"json": "{"}}},
    "two constraints": {"decoding": {"structured_output": {"regex": "a"}, "regex": "b"}},
    "a stream interval of zero": {"stream_interval": 0},
    "an image": {"media": [{"modality": "MODALITY_IMAGE", "data_uri": "data:image/png;base64,AAAA"}]},
}
REFUSED = [pytest.param(fields, StatusCode.INVALID_ARGUMENT, id=name) for name, fields in INVALID.items()] + [
    pytest.param({"model": "other"}, StatusCode.NOT_FOUND, id="another model"),
    pytest.param({"lora_name": "sql"}, StatusCode.FAILED_PRECONDITION, id="an adapter"),
]


@pytest.mark.parametrize(("fields", "code"), REFUSED)
def test_a_bad_request_is_refused_with_a_reason(generate, stream, fields, code):
    for call in (generate, lambda **fields: [*stream(**fields)]):
        with pytest.raises(grpc.RpcError) as refusal:
            call(**fields)
        assert refusal.value.code() == code, refusal.value.details()
        assert refusal.value.details()
