"""Parts of vLLM that deployments use only with GPUs, here on a CPU."""

import json
import signal

import psutil
import pytest

from tests.engine.calls import forward, generate, request
from tests.support.gpu_runner import launch_gpu_runner
from tests.support.pools import total, transfer_environment, write_vision_model
from tests.support.processes import eventually
from tests.support.tiny_text import launch_tiny
from tokenyard_api.resource.spec import Spec
from tokenyard_api.stubs.inference_pb2_grpc import InferenceStub
from tokenyard_operator.render.transfers import transfer_flags

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive]

PROMPT = list(range(1000, 1013))
KINDS = {
    "penalties and seed": {
        "temperature": 0.8,
        "sampling": {"seed": 7},
        "decoding": {"frequency_penalty": 1.5, "repetition_penalty": 1.3},
        "stopping": {"ignore_eos": True},
    },
    "grammar": {"decoding": {"structured_output": {"regex": r"([a-z]{1,3},){26}"}}},
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_runner_of_gpus_continues_a_stream_identically(gpu_runner, kind):
    """The later cuts find some of their sent tokens in the cache."""
    asked, cuts = request(PROMPT, 8, **KINDS[kind]), (1, 4, 7)
    (whole,) = generate(gpu_runner, asked)
    assert len(whole.tokens) == 8
    rests = generate(gpu_runner, *({"request": asked, "sent": whole.tokens[:cut]} for cut in cuts))
    assert [rest.tokens for rest in rests] == [whole.tokens[cut:] for cut in cuts]


def test_a_stream_continues_identically_under_speculation(tmp_path, tiny_models):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    # With only two tokens to choose from, the answer repeats itself, and so there are drafts.
    asked, cuts = request([500, 501] * 7, 10, decoding={"allowed_token_ids": [500, 501]}), (1, 5, 9)
    flag = f"--speculative-config={json.dumps(drafts)}"
    with launch_gpu_runner(tmp_path, tiny_models / "llama", flag) as engine:
        (whole,) = generate(engine.wait_ready(), asked)
        rests = generate(engine, *({"request": asked, "sent": whole.tokens[:cut]} for cut in cuts))
        metrics = forward(engine, "/metrics", method="GET")[1]
    assert [rest.tokens for rest in rests] == [whole.tokens[cut:] for cut in cuts]
    assert total(metrics, "vllm:spec_decode_num_accepted_tokens_total") > 0


def test_an_encoder_without_its_language_model_answers_the_sidecars_probe(tmp_path):
    flags = transfer_flags(Spec.model_validate({"model": "m", "encode": {"sharedMemory": "2Mi"}}), "encode")
    assert "ec_producer" in str(flags)
    options = {"env": transfer_environment(), "multimodal": True}
    model = write_vision_model(tmp_path)
    with launch_gpu_runner(tmp_path, model, *flags, "--limit-mm-per-prompt.video=0", **options) as encoder:
        (answer,) = generate(encoder.wait_ready(), {"request": request([0], 1), "final_only": True})
    assert (answer.tokens, answer.finish.finish_reason) == ([], answer.finish.STOP)


def test_the_steps_of_one_data_parallel_rank_do_not_hide_another_that_hangs(tmp_path, tiny_model):
    with launch_tiny(tmp_path, tiny_model, "--data-parallel-size=2") as engine:
        engine.wait_ready()
        processes = psutil.Process(engine.process.popen.pid).children(recursive=True)
        (second,) = (each for each in processes if "EngineCore_DP1" in str(each.cmdline()))
        second.send_signal(signal.SIGSTOP)
        eventually(lambda: engine.activity().silent_ranks == 1)
        before = engine.activity().steps

        with engine.channel() as channel:
            first_rank = [("x-data-parallel-rank", "0")]
            answer = InferenceStub(channel).Generate(request(PROMPT, 8), metadata=first_rank, timeout=120)
        assert answer.outputs.finish_info.num_output_tokens == 8
        assert (engine.activity().steps, engine.activity().silent_ranks) == (before, 1)

        second.send_signal(signal.SIGCONT)
        eventually(lambda: engine.activity().steps > before)
