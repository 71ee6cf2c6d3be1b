"""Embeddings through frontend, sidecar and mock."""

from array import array
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.embeddings.answers import embed, refusal, vectors
from tests.support.frontends import Yard
from tests.support.processes import eventually
from tokenyard_worker.mock.embedding import vector
from tokenyard_worker.mock.model import Model

MODEL = Model()
FLAGS = ("--step-ms=1", "--prefill-us=0", "--max-model-len=100", "--max-num-seqs=8")


def expected(*texts, dimensions=64):
    return [array("f", vector(MODEL.encode(text), dimensions)).tolist() for text in texts]


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("embeddings")) as yard:
        yield yard


@pytest.fixture(scope="module")
def worker(processes):
    return processes.mock_worker(*FLAGS, task="embed")


@pytest.fixture(scope="module")
def frontends(processes, worker):
    tokens = processes.frontend(worker, task="embed", queue=32)
    text = processes.frontend(worker, task="embed", use_vllm_tokenizer=True)
    return {"tokens": tokens.wait_for_workers(), "text": text.wait_for_workers()}


@pytest.fixture(params=["tokens", "text"])
def frontend(request, frontends):
    return frontends[request.param]


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_every_form_of_input_gives_its_vectors_in_order(frontend, encoding):
    one, two = MODEL.encode("one"), MODEL.encode("two more")
    forms = [("one", 1, 3), (["one", "two more"], 2, 11), (one, 1, 3), ([one, two], 2, 11)]
    for given, count, tokens in forms:
        reply = embed(frontend, given, encoding_format=encoding)
        assert vectors(reply) == expected("one", "two more")[:count]
        assert reply.json()["usage"]["prompt_tokens"] == reply.json()["usage"]["total_tokens"] == tokens


def test_the_openai_client_gets_shorter_vectors_and_its_tokens_are_counted(frontend):
    before = frontend.metric("tokenyard_prompt_tokens_total")
    with openai.OpenAI(
        base_url=frontend.url + "/v1", api_key="-", http_client=httpx.Client(trust_env=False, verify=False)
    ) as client:
        answer = client.embeddings.create(model="m", input=["a", "bc"], dimensions=8)
    assert [entry.embedding for entry in answer.data] == expected("a", "bc", dimensions=8)
    assert frontend.metric("tokenyard_prompt_tokens_total") == before + 3


@pytest.mark.parametrize(
    ("given", "more", "param", "cause"),
    [
        ([], {}, "input", "empty"),
        # The mock's tokenizer adds no special tokens.
        (["a", ""], {}, "input[1]", "empty"),
        ([[1], []], {}, "input[1]", "empty"),
        (["a", "b", "c" * 101], {}, "input[2]", "maximum context length is 100"),
        ([[1], [1] * 101], {}, "input[1]", "maximum context length is 100"),
        ([[1], [1, 5000]], {}, "input[1]", "5000 is out of vocabulary"),
        ([[1], [1, -1]], {}, "input[1][1]", ">= 0"),
        (["a", [1]], {}, "input", "input[1] is not of the same kind"),
        (["a", None], {}, "input[1]", "null"),
        (["a"] * 16_385, {}, "input", "more than 16384"),
        ("a", {"dimensions": 0}, "dimensions", ">= 1"),
        ("a", {"dimensions": 65}, "dimensions", "has 64"),
        ("a", {"truncate_prompt_tokens": 101}, "truncate_prompt_tokens", "100"),
        ("a", {"encoding_format": "bytes"}, "encoding_format", "bytes_only"),
    ],
)
def test_bad_input_is_named(frontend, given, more, param, cause):
    status, named, message = refusal(embed(frontend, given, **more))
    assert (status, named) == (400, param)
    assert cause in message


def test_a_batch_as_large_as_openais_is_served(frontends):
    assert len(embed(frontends["tokens"], ["a"] * 2048).json()["data"]) == 2048


def test_chat_on_an_embedding_model_names_the_task(frontends):
    reply = frontends["tokens"].client.post("/v1/chat/completions", json={"messages": []})
    assert reply.status_code == 404
    assert "task is `embed`" in reply.text


def test_batches_larger_than_the_queue_are_served_side_by_side(frontends):
    batches = [[f"{batch} {n}" for n in range(100)] for batch in range(4)]
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda texts: embed(frontends["tokens"], texts), batches)
    assert [vectors(reply) for reply in replies] == [expected(*texts) for texts in batches]


def test_a_client_that_hangs_up_frees_the_engine(frontends, worker):
    frontend = frontends["tokens"]
    with pytest.raises(httpx.ReadTimeout):
        frontend.client.post("/v1/embeddings", json={"input": ["[mock: hold]"] * 50}, timeout=0.2)
    eventually(lambda: frontend.metric("tokenyard_requests_total", status="499") == 1)
    eventually(lambda: not worker.engine.activity().running)
    assert (frontend.report().running, frontend.report().queued) == (0, 0)
    assert vectors(embed(frontend, "next")) == expected("next")


def test_a_batch_is_spread_and_only_what_a_dying_worker_held_is_done_again(yard, worker):
    doomed = yard.mock_worker(*FLAGS, "--fault=hold", task="embed")
    frontend = yard.frontend(worker, doomed, task="embed").wait_for_workers()
    texts = [str(n) for n in range(100)]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(embed, frontend, texts)
        # It is given 10: those that it runs, and a few more.
        eventually(lambda: doomed.engine.activity().waiting == 2)
        doomed.engine.kill()
    assert vectors(reply.result()) == expected(*texts)
    assert 10 <= frontend.metric("tokenyard_failovers_total") < len(texts)


def test_a_model_that_the_frontend_cannot_reproduce_falls_back_to_text(yard, tmp_path):
    (tmp_path / "tokenizer.json").write_text(MODEL.tokenizer_json)
    # The mock has Jinja's own `tojson`, which sorts and escapes.
    (tmp_path / "chat_template.jinja").write_text("{{ messages | tojson }}")
    frontend = yard.frontend(yard.mock_worker(model=str(tmp_path), task="embed"), task="embed")
    (report,) = frontend.wait_for_workers().report().workers
    assert report.capabilities.tokenizer == "engine"
    assert "differently" in report.tokenizer_fallback
    assert vectors(embed(frontend, "one")) == expected("one")
