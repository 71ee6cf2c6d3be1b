"""The tokens that a request is counted for, and what its log line says."""

import json
import signal
import time

import httpx
import pytest

from tests.support.processes import eventually
from tests.support.scripted import ScriptedWorker
from tokenyard_api.stubs.link_pb2 import HttpReply

# The last field has it forwarded.
MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "vllm_xargs": {"a": 1}}
ANTHROPIC = {"input_tokens": 31, "cache_read_input_tokens": 384, "cache_creation_input_tokens": 16}


def counted(frontend, status):
    eventually(lambda: frontend.metric("tokenyard_requests_total"))
    assert frontend.metric("tokenyard_requests_total", status=str(status)) == 1
    return [frontend.metric(f"tokenyard_{kind}_tokens_total") for kind in ("prompt", "cached", "output")]


def hang_up(frontend, path, body, after):
    with pytest.raises(httpx.ReadTimeout):
        frontend.client.post(path, json=body, timeout=after)


def event(name, **data):
    return f"event: {name}\ndata: {json.dumps(data)}\n\n".encode()


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_cached_tokens_are_part_of_the_prompt(yard, stream):
    def forward(_):
        if not stream:
            yield HttpReply(status=200, body=json.dumps({"usage": ANTHROPIC | {"output_tokens": 9}}).encode())
            return
        yield HttpReply(status=200, content_type="text/event-stream")
        yield HttpReply(body=event("message_start", message={"usage": {"input_tokens": 431}}))
        yield HttpReply(body=event("message_delta", usage=ANTHROPIC | {"output_tokens": 9}))

    frontend = yard.frontend(yard.enter_context(ScriptedWorker(forward))).wait_for_workers()
    assert frontend.client.post("/v1/messages", json=MESSAGES | {"stream": stream}).is_success
    assert counted(frontend, 200) == [431, 384, 9]


def test_a_hang_up_on_a_whole_answer_counts_what_was_generated(yard):
    frontend = yard.frontend(yard.mock_worker("--step-ms=1")).wait_for_workers()
    prompt = "[mock: hold after=30]"
    hang_up(frontend, "/v1/completions", {"prompt": prompt, "max_tokens": 60, "n": 2}, after=4)
    assert counted(frontend, 499) == [len(prompt), 0, 60]


def test_a_hang_up_on_a_batch_counts_the_inputs_that_were_embedded(yard):
    frontend = yard.frontend(yard.mock_worker("--step-ms=1", task="embed"), task="embed").wait_for_workers()
    hang_up(frontend, "/v1/embeddings", {"input": ["one", "three", "[mock: hold]"]}, after=2)
    assert counted(frontend, 499) == [8, 0, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_on_a_forwarded_request_counts_what_its_worker_had_reported(yard, stream):
    def forward(_):
        head = {"status": 200, "content_type": "text/event-stream", "body": event("delta")} if stream else {}
        yield HttpReply(prompt_tokens=12, output_tokens=5, **head)
        worker.closed.wait()

    worker = yard.enter_context(ScriptedWorker(forward))
    frontend = yard.frontend(worker).wait_for_workers()
    hang_up(frontend, "/v1/messages", MESSAGES | {"stream": stream}, after=1)
    assert counted(frontend, 499) == [12, 0, 5]


def test_the_log_line_says_where_a_request_ran_how_long_it_waited_and_how_often_it_moved(yard):
    workers = [yard.mock_worker("--step-ms=1", sidecar={"name": name}) for name in ("a", "b")]
    frontend = yard.frontend(*workers).wait_for_workers()
    with frontend.stream("[mock: hold after=3]") as stream:
        time.sleep(0.5)
        (first,) = (worker for worker in workers if worker.engine.activity().running)
        first.engine.kill()
        list(stream)
    lines = eventually(lambda: [line for line in frontend.output().splitlines() if '"Request"' in line])
    (line,) = map(json.loads, lines)
    assert (line["model"], line["moves"], line["output_tokens"]) == ("m", 1, 16)
    assert {line["worker"], first.options.name} == {"a", "b"}
    assert line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"] - 0.5


def test_a_stream_that_moves_keeps_the_cached_tokens_of_its_first_worker(yard):
    first = yard.mock_worker("--step-ms=1")
    second = yard.mock_worker("--step-ms=1")
    second.signal_all(signal.SIGSTOP)
    frontend = yard.frontend(first, second).wait_for_workers(1)
    opening = "x" * 64
    assert frontend.complete(opening + "y", max_tokens=1).is_success
    with frontend.stream(opening + "[mock: hold after=12]", max_tokens=16) as stream:
        second.signal_all(signal.SIGCONT)
        frontend.wait_for_workers()
        first.engine.kill()
        assert list(stream)[-1] == "[DONE]"
    eventually(lambda: frontend.metric("tokenyard_requests_total", status="200") == 2)
    assert frontend.metric("tokenyard_failovers_total") == 1
    assert frontend.metric("tokenyard_cached_tokens_total") == 64
