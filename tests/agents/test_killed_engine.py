"""An engine is killed inside the arguments of a call, under a stream of each dialect."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from tests.support.dialects import DIALECTS, answer_of, body_for
from tests.support.scripts import SLOW, tool_call

pytestmark = pytest.mark.vllm

LONG_CALL = tool_call("note", text=f"東京{SLOW}{' ferry' * 100}{SLOW} 🙂")


def test_streams_are_the_same_with_and_without_a_kill(scripts, doomed, served, yard):
    cases = {}
    for path in DIALECTS:
        for way, fields in (("fast", {}), ("forwarded", {"vllm_xargs": {"a": 1}})):
            name = way + path.replace("/", "_")
            words = scripts.write(name, f"<think>Hm</think>Sure.{LONG_CALL}{tool_call('note', text='b')}")
            cases[name] = path, body_for(path, words, tools=True, stream=True, **fields)

    def answer(frontend, path, body):
        return answer_of(frontend.client, path, body | {"cache_salt": uuid4().hex})

    worker = yard.worker(doomed)
    frontend = yard.frontend(worker, wait_for_worker=300).wait_for_workers()
    with ThreadPoolExecutor(len(cases)) as pool:
        disturbed = [pool.submit(answer, frontend, *case) for case in cases.values()]
        scripts.wait_until_slow(*cases)
        doomed.kill()
        worker.kill()
        yard.worker(served.sidecar.engine, link_port=worker.options.link_port)
    for case, got in zip(cases.values(), disturbed, strict=True):
        assert got.result() == answer(served.fast, *case)
        assert "ferry 🙂" in str(got.result())
    assert frontend.metric("tokenyard_failovers_total") >= len(cases)
