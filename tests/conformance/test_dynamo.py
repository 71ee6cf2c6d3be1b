"""A client of vLLM's protocol that was written without us in mind."""

import asyncio
import json
import shutil
import subprocess
import tempfile
from functools import partial

import httpx
import pytest

from benchmarks.serving import dynamo, network
from tests.conformance.dynamo_chat import pipe
from tests.support.processes import require

CHAT = {
    "model": "m",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 12,
}


@pytest.mark.vllm
async def test_dynamo_serves_a_chat_through_the_bridge(
    pytestconfig, tmp_path, starting_vllm_rs, bridge, vllm_rs
):
    may_isolate = shutil.which("unshare") and subprocess.call(network.isolated("platform")) == 0
    require(may_isolate, "permission to make a network namespace")
    dynamo.install()

    to_bridge = partial(pipe, partial(asyncio.open_connection, *bridge.address.split(":")))
    # pytest's own folder may be too long for a socket's path.
    with tempfile.TemporaryDirectory() as folder:
        async with await asyncio.start_unix_server(to_bridge, socket := f"{folder}/bridge"):
            command = network.isolated(
                "tests.conformance.dynamo_chat", socket, str(tmp_path), json.dumps(CHAT)
            )
            output = await asyncio.to_thread(subprocess.check_output, command, cwd=pytestconfig.rootpath)

    answer = json.loads(output)
    expected = httpx.post(
        f"{vllm_rs.url}/v1/chat/completions", json=CHAT, timeout=300, trust_env=False
    ).json()
    assert "Paris" in answer["choices"][0]["message"]["content"], answer
    assert answer["choices"][0]["message"]["content"] == expected["choices"][0]["message"]["content"]
    assert answer["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
