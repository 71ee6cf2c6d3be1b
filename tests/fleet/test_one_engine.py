"""One worker with real vLLM: its names, whole answers, and what requests are counted for."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import MODEL, launch_bridge
from tests.support.frontends import Yard
from tests.support.processes import eventually
from tests.support.raw_requests import send

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive]

CHAT = {"messages": [{"role": "user", "content": "Tell me about Paris."}], "temperature": 0}
TEXT = {"prompt": "Paris is", "temperature": 0}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    with launch_bridge(folder, "--enable-prompt-tokens-details", tool_parser="hermes") as server:
        yield server.wait_ready()


@pytest.fixture
def served(engine, tmp_path):
    with Yard(tmp_path) as yard:
        worker = yard.worker(engine)
        frontend = yard.frontend(worker, wait_for_worker=300).wait_for_workers()
        yield SimpleNamespace(yard=yard, worker=worker, frontend=frontend)


def generated(worker):
    return worker.metric("vllm:generation_tokens_total")


def last_log_line(frontend):
    lines = eventually(lambda: [line for line in frontend.output().splitlines() if '"Request"' in line])
    return json.loads(lines[-1])


def test_the_names_and_adapters_of_vllms_flags_are_served_and_no_other(yard):
    """It has an engine of its own, because `--lora-modules` sends every request to vLLM's handlers."""
    flags = ("--served-model-name", "m", "alias", f"--lora-modules=sql={write_adapter(yard.folder / 'sql')}")
    engine = yard.enter_context(launch_bridge(yard.folder, *flags, served_name=None, lora=True))
    frontend = yard.frontend(yard.worker(engine.wait_ready()), served_name=MODEL).wait_for_workers()
    assert [model["id"] for model in frontend.client.get("/v1/models").json()["data"]] == [
        "m",
        "alias",
        "sql",
    ]
    replies = {
        name: frontend.complete(**TEXT, model=name, max_tokens=4) for name in ("m", "alias", "sql", MODEL)
    }
    assert replies.pop(MODEL).status_code == 404
    texts = {name: reply.json()["choices"][0]["text"] for name, reply in replies.items()}
    assert texts["m"] == texts["alias"] != texts["sql"]


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/completions", TEXT), ("/v1/completions", TEXT | {"logprobs": 1}), ("/v1/chat/completions", CHAT)],
    ids=["plain", "logprobs", "parsed"],
)
def test_an_answer_that_is_not_streamed_goes_on_from_its_last_report(served, path, body):
    def answer():
        reply = served.frontend.client.post(path, json=body | {"max_tokens": 60, "ignore_eos": True}).json()
        (choice,) = reply["choices"]
        scored = (choice["logprobs"] or {}).get("tokens")
        return choice.get("text") or choice["message"]["content"], scored, reply["usage"]["completion_tokens"]

    worker = served.worker
    before = generated(worker)
    with ThreadPoolExecutor() as pool:
        disturbed = pool.submit(answer)
        eventually(lambda: generated(worker) >= before + 30, 300)
        worker.kill()
        successor = served.yard.worker(worker.engine, link_port=worker.options.link_port)
    # Starting again would have cost at least 30 more.
    assert generated(successor) - before < 60 + 30
    assert served.frontend.metric("tokenyard_failovers_total") >= 1
    assert disturbed.result() == answer()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", TEXT),
        ("/v1/chat/completions", CHAT),
        ("/v1/completions", TEXT | {"bad_words": ["forwarded"]}),
        ("/v1/completions", TEXT | {"bad_words": ["forwarded"], "stream": True}),
    ],
    ids=["plain", "parsed", "forwarded", "forwarded stream"],
)
def test_a_hang_up_is_counted_for_the_tokens_that_it_used(served, path, body):
    before = generated(served.worker)
    with ExitStack() as connections:
        send(connections, served.frontend, body | {"max_tokens": 900, "ignore_eos": True}, path)
        eventually(lambda: generated(served.worker) >= before + 5, 300)
        time.sleep(3)
    line = last_log_line(served.frontend)
    eventually(lambda: not served.worker.engine.activity().running)
    assert (line["status"], line["prompt_tokens"] > 0) == (499, True)
    assert 5 <= line["output_tokens"] <= generated(served.worker) - before


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_is_counted_with_its_cached_tokens(served, stream):
    body = {"model": "m", "messages": [{"role": "user", "content": "Paris " * 400}], "max_tokens": 2}
    counted = served.frontend.client.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    for _ in range(2):
        assert served.frontend.client.post("/v1/messages", json=body | {"stream": stream}).is_success
    eventually(lambda: served.frontend.output().count('"/v1/messages"') == 2)
    line = last_log_line(served.frontend)
    assert (line["prompt_tokens"], line["cached_tokens"]) == (counted, 384)


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_nothing_matches_gets_400(served, stream):
    reply = served.frontend.complete("Hi", structured_outputs={"regex": r"[^\s\S]"}, stream=stream)
    assert reply.status_code == 400, reply.text
    assert served.frontend.metric("tokenyard_failovers_total") == 0
