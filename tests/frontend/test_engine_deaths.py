"""Engines that die together, hang or drain, and requests that kill them."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import openai
import pytest

from tests.support.engines import launch_mock
from tests.support.frontends import streamed_text
from tests.support.processes import eventually
from tokenyard_worker.mock.model import Model

HOLD = "[mock: hold after=30]"


def expected(prompt, tokens):
    return Model().expected_text(prompt, tokens).rstrip("\ufffd")


def restart(yard, worker, *flags):
    worker.engine.kill()
    worker.engine = yard.enter_context(launch_mock(yard.folder, *flags, listen=worker.engine.address))


def starts(worker):
    return worker.output().count('"Relayed"')


def test_when_all_engines_die_at_once_every_stream_waits_and_continues(yard):
    workers = [yard.mock_worker("--step-ms=1") for _ in range(3)]
    frontend = yard.frontend(*workers, wait_for_worker=300).wait_for_workers()
    prompts = [f"{HOLD} {number}" for number in range(30)]
    with ExitStack() as stack:
        streams = [stack.enter_context(frontend.stream(prompt, max_tokens=60)) for prompt in prompts]
        # The others' deaths become known only after the first one's streams have moved to them.
        for worker in workers[1:]:
            worker.engine.process.signal_all(signal.SIGSTOP)
        workers[0].engine.kill()
        eventually(lambda: frontend.metric("tokenyard_failovers_total"))
        for worker in workers[1:]:
            worker.engine.kill()
        for worker in workers:
            restart(yard, worker, "--step-ms=1")
        assert [streamed_text(list(stream)) for stream in streams] == [expected(p, 60) for p in prompts]


def test_a_request_that_kills_engines_is_refused_from_then_on_and_those_beside_it_finish(yard):
    frontend = yard.frontend(*(yard.mock_worker() for _ in range(3)), wait_for_worker=5).wait_for_workers()
    client = openai.OpenAI(base_url=f"{frontend.url}/v1", api_key="none")
    prompts = [f"Bystander {number}" for number in range(10)]
    killer = {"model": "m", "messages": [{"role": "user", "content": "[mock: crash]"}]}
    with ExitStack() as stack:
        streams = [stack.enter_context(frontend.stream(p, max_tokens=250)) for p in prompts]
        with pytest.raises(openai.InternalServerError) as failure:
            client.chat.completions.create(**killer)
        assert [streamed_text(list(stream)) for stream in streams] == [expected(p, 250) for p in prompts]
    assert failure.value.response.headers["x-should-retry"] == "false"
    with pytest.raises(openai.BadRequestError, match="this same request"):
        client.chat.completions.create(**killer)
    assert frontend.wait_for_workers(1).complete("Hi").is_success


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("code", "status", "tries"), [("INVALID_ARGUMENT", 400, 1), ("INTERNAL", 500, 2)])
def test_an_engine_that_lives_is_not_said_to_have_failed(mock_frontend, stream, code, status, tries):
    before = mock_frontend.metric("tokenyard_failovers_total")
    reply = mock_frontend.complete(f"[mock: fail code={code} message=Oops]", stream=stream)
    assert (reply.status_code, reply.json()["error"]["message"]) == (status, "Oops")
    assert mock_frontend.metric("tokenyard_failovers_total") - before == tries - 1


def test_an_answer_that_is_not_streamed_continues_where_its_worker_was_lost(yard):
    # Each engine gives a request 30 tokens and no more, so starting again would never end.
    flags = ("--step-ms=1", "--fault=hold after=30")
    worker = yard.mock_worker(*flags)
    frontend = yard.frontend(worker, wait_for_worker=300).wait_for_workers()
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(frontend.complete, "Hi", max_tokens=50, logprobs=1)
        plain = pool.submit(frontend.complete, "Ho", max_tokens=50)
        eventually(lambda: worker.engine.activity().running == 2)
        time.sleep(2.5)
        restart(yard, worker, *flags)
        try:
            (choice,) = asked.result(30).json()["choices"]
            assert plain.result(30).json()["choices"][0]["text"] == expected("Ho", 50)
        finally:
            frontend.kill()
    assert (choice["text"], len(choice["logprobs"]["tokens"])) == (expected("Hi", 50), 50)


def test_a_frontend_that_was_itself_stopped_keeps_its_workers(yard):
    worker = yard.mock_worker("--step-ms=1")
    frontend = yard.frontend(worker, worker_silence=2).wait_for_workers()
    with frontend.stream(HOLD, max_tokens=60):
        frontend.signal_all(signal.SIGSTOP)
        time.sleep(3)
        frontend.signal_all(signal.SIGCONT)
        assert frontend.complete("Hi").status_code == 200
        assert "Lost a worker" not in frontend.output()
        assert frontend.metric("tokenyard_failovers_total") == 0


def test_a_frozen_engine_loses_its_streams_long_before_it_counts_as_stalled(yard):
    workers = [yard.mock_worker("--step-ms=1", sidecar={"stall_timeout": 3600}) for _ in range(2)]
    frontend = yard.frontend(*workers).wait_for_workers()
    with frontend.stream(HOLD, max_tokens=60) as stream:
        chunks = list(islice(stream, 5))
        (frozen,) = (worker for worker in workers if worker.engine.activity().running)
        frozen.engine.process.signal_all(signal.SIGSTOP)
        eventually(lambda: frontend.metric("tokenyard_failovers_total"), 25)
        assert streamed_text(chunks + list(stream)) == expected(HOLD, 60)
    assert [frontend.complete("Hi").status_code for _ in range(10)] == [200] * 10
    assert starts(frozen) == 1
    frozen.engine.process.signal_all(signal.SIGCONT)
    eventually(lambda: frontend.complete("Hi").is_success and starts(frozen) > 1)


def test_an_engine_that_takes_no_step_gets_no_new_request(yard):
    workers = [yard.mock_worker("--step-ms=1", sidecar={"stall_timeout": 3600}) for _ in range(2)]
    frontend = yard.frontend(*workers).wait_for_workers()
    with frontend.stream("[mock: stall after=1]"), ExitStack() as others:
        (stuck,) = (worker for worker in workers if worker.engine.activity().running)
        # Its sidecar's probe is the second request there.
        eventually(lambda: stuck.engine.activity().waiting, 25)
        time.sleep(1)
        for _ in range(6):
            others.enter_context(frontend.stream(HOLD, max_tokens=60))
        assert starts(stuck) == 1


def test_the_decoding_worker_stands_in_for_a_frozen_prefill_engine(yard):
    decode = yard.mock_worker("--step-ms=1", "--role=decode")
    prefill = yard.mock_worker("--role=prefill", sidecar={"pool": "prefill", "stall_timeout": 3600})
    frontend = yard.frontend(decode, prefill).wait_for_workers()
    prefill.engine.process.signal_all(signal.SIGSTOP)
    for prompt in ("a" * 600, "b" * 600):
        reply = frontend.client.post("/v1/completions", json={"prompt": prompt}, timeout=25)
        assert reply.json()["choices"][0]["text"] == expected(prompt, 16)
    assert frontend.metric("tokenyard_prefills_total", outcome="unavailable") >= 1


def test_a_stream_leaves_a_draining_worker_at_once_if_another_can_continue_it(yard):
    workers = [yard.mock_worker("--step-ms=1", sidecar={"drain_timeout": 3600}) for _ in range(2)]
    frontend = yard.frontend(*workers).wait_for_workers()
    with frontend.stream(HOLD, max_tokens=60) as stream:
        (leaving,) = (worker for worker in workers if worker.engine.activity().running)
        leaving.signal_all(signal.SIGTERM)
        assert leaving.popen.wait(30) == 0
        assert streamed_text(list(stream)) == expected(HOLD, 60)


def test_a_stream_that_no_other_worker_can_continue_finishes_on_its_draining_worker(yard):
    old = yard.mock_worker("--step-ms=10", sidecar={"drain_timeout": 3600})
    new = yard.mock_worker(revision="new")
    new.signal_all(signal.SIGSTOP)
    frontend = yard.frontend(old, new).wait_for_workers(1)
    with frontend.stream("Hi", max_tokens=250) as stream:
        new.signal_all(signal.SIGCONT)
        old.signal_all(signal.SIGTERM)
        assert streamed_text(list(stream)) == expected("Hi", 250)
    assert frontend.metric("tokenyard_failovers_total") == 0
