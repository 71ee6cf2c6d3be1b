"""Two workers with real vLLM: routing, adapters, traces, and the death of one."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from threading import Barrier
from types import SimpleNamespace

import psutil
import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import launch_bridge
from tests.support.frontends import Yard, events, light_python, streamed_text
from tests.support.processes import eventually, free_port
from tests.support.shared import Shared
from tests.support.traces import Collector

pytestmark = pytest.mark.vllm

QUESTION = [{"role": "user", "content": "Tell me about Paris."}]
FIELDS = {name: {"enum": [f"the {name} of Paris", "unknown to me"]} for name in ("river", "tower", "museum")}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
STREAMS = {
    "greedy": {"logprobs": True, "stop": "never said", "frequency_penalty": 0.8},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    "seeded": {"temperature": 1, "seed": 3, "n": 2, "presence_penalty": 1, "min_tokens": 48},
}


@contextmanager
def start_pair(folder):
    with Yard(folder) as yard:
        collector, listed = yard.enter_context(Collector()), folder / "adapters.json"
        flags = (f"--otlp-traces-endpoint={collector.url}",)
        engines = [yard.enter_context(launch_bridge(folder, *flags, lora=True)) for _ in range(2)]
        workers = [yard.worker(engine.wait_ready(), adapters=str(listed)) for engine in engines]
        options = {"python": light_python(), "adapters": str(listed), "otlp_endpoint": collector.url}
        frontend = yard.frontend(*workers, **options).wait_for_workers()
        yield SimpleNamespace(yard=yard, frontend=frontend, workers=workers, listed=listed, traces=collector)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Shared(lambda: start_pair(tmp_path_factory.mktemp("pair"))) as shared:
        yield shared


@pytest.fixture
def pair(shared):
    return shared.get()


def test_a_prompt_goes_to_the_engine_that_has_its_prefix(pair):
    def hits():
        return sum(worker.metric("vllm:prefix_cache_hits_total") for worker in pair.workers)

    def known():
        return pair.frontend.metric("tokenyard_known_prefixes")

    def settled():
        """The events of earlier requests may still be on their way."""
        before = known()
        time.sleep(1)
        return known() == before

    for worker in pair.workers:
        eventually(lambda w=worker: "Following" in w.output())
    eventually(settled)
    known_before, hits_before = known(), hits()
    prefixes = [list(range(start, start + 256)) for start in (1000, 2000)]
    for prefix, salt in zip(prefixes, (None, "salt"), strict=True):
        assert pair.frontend.complete([*prefix, 1], max_tokens=1, cache_salt=salt).is_success
    eventually(lambda: known() == known_before + 8)
    for turn in range(6):
        for prefix, salt in zip(prefixes, (None, "salt"), strict=True):
            assert pair.frontend.complete([*prefix, 2 + turn], max_tokens=1, cache_salt=salt).is_success
    # By chance alone, each prefix would miss once more.
    assert eventually(lambda: hits() >= hits_before + 12 * 256)


def test_a_requests_trace_and_id_reach_the_worker_and_its_prompt_reaches_no_log(pair):
    for number, more in enumerate(({}, {"bad_words": ["sends it to vLLM's own handler"]}), 1):
        trace, client, name = f"{number:032x}", "c" * 16, f"needle-{number}"
        headers = {"traceparent": f"00-{trace}-{client}-01", "X-Request-Id": name}
        body = {"prompt": "My secret plan", "max_tokens": 2, **more}
        assert pair.frontend.client.post("/v1/completions", json=body, headers=headers).is_success

        def by_parent(trace=trace):
            spans = {s.parent_span_id.hex(): s for s in pair.traces.spans if s.trace_id.hex() == trace}
            return len(spans) == 2 and spans

        spans = eventually(by_parent)
        assert spans[client].name == "POST /v1/completions"
        assert spans[spans[client].span_id.hex()].name == "llm_request"
        (worker,) = (worker for worker in pair.workers if name in worker.output())
        for log in (pair.frontend.output(), worker.output(), worker.engine.process.output()):
            assert json.loads(next(line for line in log.splitlines() if name in line))["level"] == "info"
            assert "secret plan" not in log


def test_adapters_come_change_and_go_and_the_base_model_never_answers_for_one(pair, tmp_path):
    frontend, folder = pair.frontend, write_adapter(tmp_path / "weights")

    def ask(model, **more):
        return frontend.complete("Paris " * 40, model=model, max_tokens=4, temperature=0, **more)

    def answers(model):
        """On the fast path, and from vLLM's own handler."""
        replies = [ask(model, **more).json() for more in ({}, {}, {"vllm_xargs": {"unused": 1}})]
        assert {reply.get("model") for reply in replies} == {model}, replies
        (text,) = {reply["choices"][0]["text"] for reply in replies}
        return text

    def want(*adapters):
        before = {a.id for w in frontend.report().workers for a in w.adapters if a.name == "sql"}
        pair.listed.write_text(json.dumps(adapters))

        def settled():
            states = [a for worker in frontend.report().workers for a in worker.adapters]
            return len(states) == 2 * len(adapters) and all(
                a.id not in before and (a.engine_name or a.error) for a in states
            )

        eventually(settled, timeout=300)

    base = answers("m")
    assert ask("sql").status_code == 404
    broken = [{"name": "absent", "source": str(tmp_path)}, {"name": "torn", "source": str(tmp_path / "torn")}]
    write_adapter(tmp_path / "torn")
    (tmp_path / "torn/adapter_model.safetensors").write_bytes(b"torn")
    want({"name": "sql", "source": folder}, *broken)
    listed = {model["id"]: model["parent"] for model in frontend.client.get("/v1/models").json()["data"]}
    assert listed == {"m": None, "sql": "m", "absent": "m", "torn": "m"}
    assert (first := answers("sql")) != base == answers("m")
    assert [ask(name).status_code for name in ("absent", "torn")] == [503, 503]
    assert "no adapter_config.json" in ask("absent").text

    # An engine keeps one adapter in memory, and reads the first again after it has loaded the second.
    write_adapter(tmp_path / "weights", seed=1)
    pair.listed.write_text(json.dumps([{"name": name, "source": folder} for name in ("sql", "other")]))
    eventually(lambda: sum(bool(a.engine_name) for w in frontend.report().workers for a in w.adapters) == 4)
    assert answers("sql") == first

    want({"name": "sql", "source": folder, "revision": "2"})
    assert answers("sql") not in (first, base)

    want()
    eventually(lambda: ask("sql").status_code == 404)
    for worker in pair.workers:
        eventually(lambda w=worker: w.engine.process.output().count("Removed LoRA adapter") == 3)


@pytest.mark.gpu
def test_streams_whose_engine_is_killed_equal_the_undisturbed_ones(pair, last_use):
    victim, survivor = pair.workers

    def stream(frontend, body, begun=lambda: None):
        body = {"messages": QUESTION, "temperature": 0, "max_tokens": 48, "stream": True} | body
        body["stream_options"] = {"include_usage": True}
        with frontend.client.stream("POST", "/v1/chat/completions", json=body) as reply:
            chunks = list(islice(rest := events(reply), 8))
            begun()
            chunks += rest
        return [streamed_text(chunks, index) for index in (0, 1)], chunks[-2]["usage"]

    def kill_core():
        """The bridge outlives it for a moment, and is the only worker to try again on."""
        children = psutil.Process(victim.engine.process.popen.pid).children()
        max(children, key=lambda child: child.memory_info().rss).kill()

    # All begin on the victim, because the other's sidecar comes only then.
    late = {"link_port": free_port()}
    frontend = pair.yard.frontend(victim, SimpleNamespace(address=f"127.0.0.1:{late['link_port']}"))
    frontend.wait_for_workers(1)
    all_begun = Barrier(len(STREAMS), action=kill_core)
    with ThreadPoolExecutor(len(STREAMS)) as threads:
        disturbed = [threads.submit(stream, frontend, body, all_begun.wait) for body in STREAMS.values()]
        victim.engine.process.popen.wait(300)
        pair.yard.worker(survivor.engine, **late)
        disturbed = [each.result() for each in disturbed]
        assert frontend.metric("tokenyard_failovers_total") >= 4
        assert disturbed == list(threads.map(partial(stream, frontend), STREAMS.values()))
    assert json.loads(disturbed[1][0][0]).keys() == FIELDS.keys()
