"""Clients that we did not write, with only the base URL changed."""

import json

import anthropic
import openai
import pytest

from scripts.models import download
from tests.support.engines import MODEL, VLLM_ENVIRONMENT
from tests.support.processes import Process
from tests.support.vllm_serve import VLLM

pytestmark = pytest.mark.vllm

QUESTION = "What is the capital of France?"
ASK = {"model": "m", "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 10}


def test_openai(bridge_frontend):
    with openai.OpenAI(base_url=f"{bridge_frontend.url}/v1", api_key="none") as client:
        with client.chat.completions.stream(**ASK, temperature=0) as stream:
            assert "Paris" in "".join(event.delta for event in stream if event.type == "content.delta")
        events = client.responses.create(
            model="m", input=QUESTION, max_output_tokens=10, temperature=0, stream=True
        )
        assert "Paris" in list(events)[-1].response.output_text
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(**ASK | {"model": "other"})


def test_anthropic(bridge_frontend):
    counted = bridge_frontend.metric("tokenyard_prompt_tokens_total")
    with anthropic.Anthropic(base_url=bridge_frontend.url, api_key="none") as client:
        with client.messages.stream(**ASK, extra_body={"temperature": 0}) as stream:
            message = stream.get_final_message()
        tokens = client.messages.count_tokens(model="m", messages=ASK["messages"]).input_tokens
    assert "Paris" in message.content[0].text
    assert bridge_frontend.metric("tokenyard_prompt_tokens_total") - counted == tokens


def test_langchain(bridge_frontend):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(
        model="m", base_url=f"{bridge_frontend.url}/v1", api_key="none", temperature=0, max_tokens=10
    )
    assert "Paris" in "".join(chunk.content for chunk in chat.stream(QUESTION))
    schema = {"title": "Answer", "type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
    chat.max_tokens = 30
    assert chat.with_structured_output(schema | {"additionalProperties": False}).invoke("Say 1.") == {"a": 1}


@pytest.mark.exhaustive
def test_vllm_bench_serve(bridge_frontend, tmp_path):
    command = [
        VLLM,
        "bench",
        "serve",
        f"--base-url={bridge_frontend.url}",
        f"--model={download(MODEL)}",
        "--served-model-name=m",
    ]
    command += ["--dataset-name=random", "--random-input-len=16", "--random-output-len=4", "--num-prompts=8"]
    command += ["--save-result", f"--result-dir={tmp_path}", "--result-filename=result.json"]
    with Process(command, tmp_path / "bench.log", VLLM_ENVIRONMENT) as bench:
        assert bench.popen.wait() == 0, bench.output()
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (8, 32)
