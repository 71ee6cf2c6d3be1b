"""`vllm serve` on the same model is the oracle."""

import pytest

from tests.parity import cases
from tests.parity.comparison import ask_all, assert_same
from tests.support.frontends import http_client

pytestmark = pytest.mark.vllm

ALL = cases.GREEDY + cases.VARIED


@pytest.fixture(scope="module")
def oracle(starting_vllm_serve, starting_bridge, starting_vllm_rs):
    """Its answers, which come while the others are asked."""
    return ask_all(starting_vllm_serve.wait_ready().client, ALL)


@pytest.mark.gpu
def test_the_bridge_gives_the_same_answers(oracle, bridge_frontend):
    assert bridge_frontend.report().workers[0].capabilities.tokenizer == "frontend"
    assert_same(ALL, oracle, ask_all(bridge_frontend.client, ALL))
    statuses = [answer.result()[0] for answer in oracle]
    assert statuses.count(200) > 100 and statuses.count(400) > 50


def test_vllm_rs_gives_the_same_answers_or_names_what_it_lacks(oracle, vllm_rs, vllm_rs_sidecar, yard):
    frontend = yard.frontend(vllm_rs_sidecar).wait_for_workers()
    answers = ask_all(frontend.client, ALL)
    odd = ALL.index(cases.TOKENIZED_DIFFERENTLY_BY_VLLM_RS)
    with http_client(vllm_rs.url) as itself:
        assert (
            answers[odd].result()[1]["usage"].items()
            <= itself.post(ALL[odd][0], json=ALL[odd][1]).json()["usage"].items()
        )
    answers[odd] = oracle[odd]

    def unsupported(status, reply):
        return status == 501 and ("`" in reply["error"]["message"])

    assert_same(ALL, oracle, answers, excused=unsupported)
    assert sum(answer.result()[0] == 501 for answer in answers) < 30


def test_the_engines_tokenizer_gives_the_same_answers(oracle, bridge_worker, yard, link_tls):
    frontend = yard.frontend(bridge_worker, link_tls=link_tls, use_vllm_tokenizer=True).wait_for_workers()
    assert frontend.report().workers[0].capabilities.tokenizer == "engine"
    sample = slice(None, -len(cases.OTHERS), 9)
    assert_same(ALL[sample], oracle[sample], ask_all(frontend.client, ALL[sample]))
    assert frontend.metric("tokenyard_output_tokens_total") > 0
