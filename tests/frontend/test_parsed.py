"""Chats whose text comes from a worker's parsers."""

import json

import pytest

from tests.support.frontends import events
from tests.support.scripted import ScriptedWorker, one_token
from tokenyard_api.stubs import link_pb2 as pb

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "note"}}]
CALL = {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "note", "arguments": "{}"}}]}
DELTAS = [
    {"reasoning": "Hm"},
    {"reasoning": ' "東京"\n'},
    {"content": "So"},
    {"content": " 🙂"},
    {"reasoning": "."},
]


def texts_and_a_call(start):
    if not start.chat_request:
        return one_token(start)
    texts = pb.Texts(streams=[start.stream] * len(DELTAS), tokens=range(len(DELTAS)))
    for delta in DELTAS:
        texts.texts.extend(delta.values())
        texts.reasoning.append("reasoning" in delta)
    end = {"outputs": {"token_ids": [7, 8, 9], "finish_info": {"finish_reason": "STOP"}}}
    parsed = json.dumps({"delta": CALL, "finish_reason": "tool_calls"}).encode()
    output = pb.Output(stream=start.stream, response=end, parsed=parsed)
    return pb.Step(texts=texts, outputs=[output]).SerializeToString()


@pytest.fixture(scope="module")
def deployment(shared_yard):
    worker = ScriptedWorker(step=texts_and_a_call, capabilities={"tool_parser": "hermes"})
    with worker, shared_yard.frontend(worker) as frontend:
        yield worker, frontend.wait_for_workers()


@pytest.mark.parametrize("running_usage", [False, True])
def test_each_text_is_a_delta_of_its_kind_and_counts_as_a_token(deployment, running_usage):
    worker, frontend = deployment
    options = {"include_usage": True, "continuous_usage_stats": running_usage}
    body = {"messages": HELLO, "tools": TOOLS, "stream": True, "stream_options": options}
    _, *chunks, usage, _ = events(frontend.client.post("/v1/chat/completions", json=body))
    assert worker.started[-1].texts
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == [*DELTAS, CALL]
    assert usage["usage"]["completion_tokens"] == len(DELTAS) + 3
    if running_usage:
        assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 5, 8]


def test_a_message_has_a_block_for_each_run_of_texts(deployment):
    _, frontend = deployment
    body = {"model": "m", "messages": HELLO, "max_tokens": 99, "stream": True}
    reply = frontend.client.post(
        "/v1/messages", json=body | {"tools": [{"name": "note", "input_schema": {}}]}
    )
    deltas = [
        (event["index"], event["delta"]) for event in events(reply) if event["type"] == "content_block_delta"
    ]
    texts = [
        (index, kind, delta[kind])
        for index, delta in deltas
        for kind in ("thinking", "text")
        if kind in delta
    ]
    assert texts == [
        (0, "thinking", "Hm"),
        (0, "thinking", ' "東京"\n'),
        (1, "text", "So"),
        (1, "text", " 🙂"),
        (2, "thinking", "."),
    ]


def test_a_chat_without_tools_needs_no_tool_parser(deployment):
    worker, frontend = deployment
    reply = frontend.client.post("/v1/chat/completions", json={"messages": HELLO})
    assert reply.json()["choices"][0]["message"]["content"] == "A"
    assert not worker.started[-1].chat_request
