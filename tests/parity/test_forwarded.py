"""Requests that vLLM's own handlers answer are counted and refused as the others are."""

import pytest

from tests.support.frontends import events
from tests.support.processes import eventually

pytestmark = pytest.mark.vllm

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_stream_without_usage_is_counted(bridge_frontend):
    before = bridge_frontend.metric("tokenyard_output_tokens_total")
    body = {"messages": HELLO, "max_tokens": 3, "ignore_eos": True, "bad_words": ["x"], "stream": True}
    with bridge_frontend.client.stream("POST", "/v1/chat/completions", json=body) as reply:
        *chunks, _ = events(reply)
    assert not any(chunk.get("usage") for chunk in chunks)
    eventually(lambda: bridge_frontend.metric("tokenyard_output_tokens_total") == before + 3)


def test_a_refused_stream_of_responses_is_an_http_error(bridge_frontend):
    body = {"input": "Hi", "top_logprobs": 21, "include": ["message.output_text.logprobs"], "stream": True}
    reply = bridge_frontend.client.post("/v1/responses", json=body)
    assert reply.status_code == 400, reply.text
    assert "logprobs" in reply.json()["error"]["message"]


def test_a_refused_stream_of_messages_is_an_http_error_in_anthropics_shape(bridge_frontend):
    wrong = {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}
    body = {"model": "m", "messages": HELLO, "max_tokens": 2, "output_config": wrong, "stream": True}
    reply = bridge_frontend.client.post("/v1/messages", json=body)
    assert reply.status_code == 400, reply.text
    assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", "invalid_request_error")
