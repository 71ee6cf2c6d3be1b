"""Two workers with stock vllm-rs."""

from itertools import islice
from types import SimpleNamespace

import pytest

from tests.support.frontends import http_client, streamed_text
from tests.support.pools import transfer_environment
from tests.support.processes import eventually, free_port
from tests.support.vllm_rs import VllmRs
from tokenyard_api.resource.spec import Spec
from tokenyard_operator.render.transfers import transfer_flags

pytestmark = pytest.mark.vllm

PLAIN = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
DIGITS = PLAIN | {"structured_outputs": {"regex": "[0-9]{200}"}, "max_tokens": 200}


@pytest.mark.exhaustive
def test_plain_text_survives_a_kill_and_structured_output_ends_in_an_error(starting_vllm_rs, yard):
    doomed = yard.enter_context(VllmRs(free_port(), free_port()).start(yard.folder))
    first, late = yard.enter_context(doomed.wait().sidecar(yard.folder)), free_port()
    survivor = starting_vllm_rs.wait()
    frontend = yard.frontend(first, SimpleNamespace(address=f"127.0.0.1:{late}"), wait_for_worker=300)
    frontend.wait_for_workers(1)
    with frontend.stream("Pi is", **DIGITS) as structured:
        next(structured)
        with frontend.stream("Paris is", **PLAIN) as plain:
            chunks = list(islice(plain, 5))
            doomed.kill()
            second = yard.enter_context(survivor.sidecar(yard.folder, link_port=late))
            chunks += plain
        *_, error, _ = structured
    assert frontend.metric("tokenyard_failovers_total") == 2
    assert streamed_text(chunks) == frontend.complete("Paris is", **PLAIN).json()["choices"][0]["text"]
    assert "structured output cannot continue" in error["error"]["message"]

    # Its KV events reach a frontend that has a choice.
    frontend = yard.frontend(second, yard.enter_context(survivor.sidecar(yard.folder))).wait_for_workers()
    eventually(lambda: "Following" in second.output())
    assert frontend.complete(list(range(3000, 3130)), max_tokens=1).is_success
    eventually(lambda: frontend.metric("tokenyard_known_prefixes") == 2)


@pytest.mark.exhaustive
def test_a_prefilled_prompt_gets_the_aggregated_answer(starting_vllm_rs, yard):
    spec = Spec.model_validate({"model": "m", "engine": {"server": "vllm-rs"}, "prefill": {}})
    servers = {pool: VllmRs(free_port(), free_port()) for pool in spec.pools}
    for pool, server in servers.items():
        server.flags += tuple(transfer_flags(spec, pool))
        yard.enter_context(server.start(yard.folder, transfer_environment()))
    workers = [yard.enter_context(s.wait().sidecar(yard.folder, pool=pool)) for pool, s in servers.items()]
    frontend = yard.frontend(*workers).wait_for_workers()

    body = {"prompt": "Paris is the capital of France. " * 40, "temperature": 0, "max_tokens": 6}
    with http_client(starting_vllm_rs.wait().url) as alone:
        ours, theirs = (client.post("/v1/completions", json=body) for client in (frontend.client, alone))
    assert ours.json()["choices"][0]["text"] == theirs.json()["choices"][0]["text"]
    eventually(lambda: frontend.metric("tokenyard_prefills_total", outcome="transferred") == 1)
