"""Engines that die around a prefill, and workers that cannot continue another's output."""

import threading
from concurrent.futures import ThreadPoolExecutor

from grpc import StatusCode

from tests.support.processes import eventually
from tests.support.scripted import ScriptedWorker, one_token
from tokenyard_api.stubs import link_pb2 as pb

LONG = "a" * 600
ABLE = {"kv_transfer": "same"}


def failure(start, code, tokens=()):
    error = {"stream": start.stream, "error": {"code": code.value[0], "message": "Oops"}}
    return pb.Step(streams=[start.stream] * len(tokens), tokens=tokens, outputs=[error]).SerializeToString()


def test_blocks_are_released_when_the_decoding_worker_is_lost_during_the_prefill(yard):
    may_finish = threading.Event()

    def compute(start):
        may_finish.wait(60)
        step = pb.Step.FromString(one_token(start))
        step.outputs[0].response.outputs.finish_info.kv_transfer_params["remote_engine_id"] = "prefill"
        return step.SerializeToString()

    prefill = yard.enter_context(ScriptedWorker(step=compute, pool="prefill", capabilities=ABLE))
    doomed = yard.enter_context(ScriptedWorker(capabilities=ABLE))
    spare = yard.enter_context(ScriptedWorker(capabilities=ABLE, phase="STARTING"))
    frontend = yard.frontend(prefill, doomed, spare).wait_for_workers(2)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(frontend.complete, LONG)
        eventually(lambda: prefill.started)
        doomed.__exit__()
        frontend.wait_for_workers(1)
        may_finish.set()
        spare.state.phase = pb.WorkerState.READY
    assert asked.result().status_code == 200
    eventually(lambda: any(start.request.request_id == "release" for start in spare.started), 20)


def test_a_request_under_which_a_prefill_engine_died_is_kept_out_of_that_pool(yard):
    dies = {"step": lambda start: failure(start, StatusCode.ABORTED), "pool": "prefill"}
    prefill, decode = (yard.enter_context(ScriptedWorker(capabilities=ABLE, **role)) for role in (dies, {}))
    frontend = yard.frontend(prefill, decode).wait_for_workers()
    assert [frontend.complete(prompt).status_code for prompt in (LONG, LONG, LONG, LONG + "b")] == [200] * 4
    assert len(prefill.started) == 2


def test_an_answer_that_nobody_has_seen_starts_again_if_it_cannot_be_continued(yard):
    def step(start):
        if len(worker.started) == 1:
            return failure(start, StatusCode.UNAVAILABLE, tokens=[66, 66])
        return failure(start, StatusCode.UNIMPLEMENTED) if start.sent else one_token(start)

    worker = yard.enter_context(ScriptedWorker(step=step))
    reply = yard.frontend(worker).wait_for_workers().complete("Hi", stop="never", seed=1)
    assert (reply.json()["choices"][0]["text"], reply.json()["usage"]["completion_tokens"]) == ("A", 1)
    assert [list(start.sent) for start in worker.started] == [[], [66, 66], []]
