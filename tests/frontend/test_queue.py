"""Who waits, in what order, and how much a worker is given."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.processes import eventually
from tests.support.raw_requests import send, send_head
from tests.support.scripted import ScriptedWorker

HOLD = "[mock: hold after=1]"


def in_engine(worker):
    activity = worker.engine.activity()
    return activity.running + activity.waiting


def test_bodies_that_follow_their_heads_late_cannot_overfill_the_queue(yard):
    frontend = yard.frontend(yard.mock_worker("--max-num-seqs=4"), queue=64).wait_for_workers()
    with ExitStack() as stack:
        bodies = [send_head(stack, frontend, {"prompt": HOLD, "n": 32}) for _ in range(20)]
        for send_body in bodies:
            send_body()

        def all_accounted_for():
            report = frontend.report()
            refused = frontend.metric("tokenyard_requests_total", status="429")
            return report.running + report.queued + 32 * refused == 32 * 20 and report

        assert eventually(all_accounted_for).queued <= 64


def test_in_a_full_queue_an_urgent_request_takes_the_place_of_the_least_urgent(yard):
    frontend = yard.frontend(yard.mock_worker("--step-ms=1", "--max-num-seqs=1"), queue=3).wait_for_workers()
    with ThreadPoolExecutor() as pool:
        with frontend.stream(HOLD, n=2):
            asked = []
            for priority in (50, 100, 50):
                asked.append(pool.submit(frontend.complete, "Hi", priority=priority))
                eventually(lambda: frontend.report().queued == len(asked))
            for invalid, status in (({"model": "other"}, 404), ({"top_p": 7}, 400)):
                assert frontend.complete("Hi", priority=-10, n=3, **invalid).status_code == status
            assert frontend.report().queued == 3
            asked.append(pool.submit(frontend.complete, "Hi", priority=-10))
            eventually(lambda: frontend.metric("tokenyard_requests_total", status="429"))
            assert frontend.report().queued == 3
        assert [reply.result().status_code for reply in asked] == [200, 429, 200, 200]
    assert "more urgent" in asked[1].result().json()["error"]["message"]


def test_an_engine_holds_a_quarter_more_than_it_runs_however_many_frontends_there_are(yard):
    worker = yard.mock_worker("--step-ms=1", "--max-num-seqs=8")
    frontends = [yard.frontend(worker) for _ in range(2)]
    for frontend in frontends:
        frontend.wait_for_workers()
    with ExitStack() as stack:
        for frontend in frontends:
            send(stack, frontend, {"prompt": HOLD, "n": 20})
        eventually(lambda: [r.running + r.queued for r in (f.report() for f in frontends)] == [20, 20])
        eventually(lambda: in_engine(worker) >= 10)
        assert (sum(frontend.report().running for frontend in frontends), in_engine(worker)) == (10, 10)


def test_urgent_work_at_one_frontend_goes_before_the_queue_of_another(yard):
    worker = yard.mock_worker("--step-ms=5", "--max-num-seqs=4")
    busy, other = (yard.frontend(worker) for _ in range(2))
    other.wait_for_workers()
    with ExitStack() as stack:
        send(stack, busy.wait_for_workers(), {"prompt": "Hi", "n": 1000, "priority": 10})
        eventually(lambda: busy.report().running == 5)
        assert other.complete("Hi", n=40, priority=-10).is_success
        # With equal shares it would have started as many as the other has.
        assert busy.report().queued > 1000 - 35
    eventually(lambda: not in_engine(worker))


def test_a_worker_that_grants_no_credit_is_used_all_the_same(yard):
    worker = yard.enter_context(ScriptedWorker(max_running=2))
    reply = yard.frontend(worker).wait_for_workers().complete("Hi", n=20)
    assert [choice["text"] for choice in reply.json()["choices"]] == ["A"] * 20


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak of memory from /proc")
def test_what_the_choices_of_a_request_share_exists_once(yard):
    frontend = yard.frontend(yard.mock_worker("--max-num-seqs=1")).wait_for_workers()

    def peak_mib():
        return (
            int(Path(f"/proc/{frontend.popen.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        )

    before = peak_mib()
    with ExitStack() as stack:
        send(stack, frontend, {"prompt": [HOLD] * 512, "allowed_token_ids": [*range(100)] * 4500})
        eventually(lambda: frontend.report().queued > 500 and frontend.report().running)
        assert peak_mib() - before < 100
