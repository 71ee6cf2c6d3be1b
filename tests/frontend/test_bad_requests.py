"""Bad input gets an error that names the cause, and harms nobody else."""

import gzip
import json
import socket

import pytest

from tests.support.frontends import streamed_text
from tests.support.processes import eventually

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
JSON = {"Content-Type": "application/json"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def replayed(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        (CHAT, {}, 400, "messages"),
        (CHAT, {"messages": [{"content": "x"}]}, 400, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "messages"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, {"messages": HELLO, "model": "other"}, 404, "model"),
        (CHAT, {"messages": HELLO, "model": ["m"]}, 400, "model"),
        (
            CHAT,
            {"messages": [replayed('{"a": "\\ud83d"}')]},
            400,
            "messages[0].tool_calls[0].function.arguments",
        ),
        (TEXT, {"prompt": "x", "seed": 2**63 - 1, "n": 2}, 400, "seed"),
        (CHAT, {"messages": [{"role": "function", "content": None}]}, 400, "messages[0].content"),
        (TEXT, {"prompt": []}, 400, "prompt"),
        (TEXT, {"prompt": [[]]}, 400, "prompt"),
        (TEXT, {"prompt": ["a", 1]}, 400, "prompt"),
        (TEXT, {"prompt": [10**6]}, 400, "prompt"),
        (TEXT, {"prompt": "x" * 9000, "stream": True}, 400, "input_tokens"),
        (TEXT, {"prompt": "x" * 10**6}, 400, "input_text"),
        (TEXT, {"prompt": "x", "temperature": -1}, 400, "temperature"),
        (TEXT, {"prompt": "x", "top_k": -2}, 400, "top_k"),
        (TEXT, {"prompt": "x", "logit_bias": {"1000000": 1}}, 400, "logit_bias"),
        (TEXT, {"prompt": "x", "stop": list("abcde")}, 400, "stop"),
        (TEXT, {"prompt": ["x", "y"], "n": 1000}, 400, "n"),
        (TEXT, {"prompt": "x", "priority": 2**31}, 400, "priority"),
        (TEXT, {"prompt": "x", "min_tokens": 2**32}, 400, "min_tokens"),
        (
            TEXT,
            {"prompt": "x", "kv_transfer_params": {"remote_host": "localhost"}},
            400,
            "kv_transfer_params",
        ),
        (
            "/v1/responses",
            {"input": "x", "vllm_xargs": {"ec_transfer_params": "x"}},
            400,
            "ec_transfer_params",
        ),
        ("/v1/embeddings", {"input": "x"}, 404, None),
        ("/v1/load_lora_adapter", {}, 404, None),
        ("/sleep", {}, 404, None),
        ("/metrics", {}, 404, None),
        ("/v1/models", {}, 405, None),
    ],
)
def test_the_error_names_the_field(mock_frontend, path, body, status, param):
    reply = mock_frontend.client.post(path, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"]) == (status, status, param)
    assert error["message"] and error["type"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "x", "y": %b}' % (b"[" * 128 + b"]" * 128), "nested deeper than 128"),
        (b"[" * 100_000, "nested deeper than 128"),
        (json.dumps({"messages": [{}] * 20_000}).encode(), "more than 16384 entries"),
        (b"[" + b"[]," * 2_000_000, "strings, lists and objects"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_read(mock_frontend, content, cause):
    reply = mock_frontend.client.post(TEXT, content=content, headers=JSON)
    assert reply.status_code in (400, 413)
    assert cause in reply.json()["error"]["message"]


def test_a_body_with_a_byte_order_mark_or_compressed_is_read_like_any_other(mock_frontend):
    def text(content, **headers):
        return mock_frontend.client.post(TEXT, content=content, headers=JSON | headers).json()["choices"][0][
            "text"
        ]

    body = b'{\r\n"prompt": "x", "unknown": %b}\r\n' % (b"[" * 127 + b"]" * 127)
    assert (
        text(body)
        == text(b"\xef\xbb\xbf" + body)
        == text(gzip.compress(body), **{"Content-Encoding": "gzip"})
    )


def post_head(length, extra=b""):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    return b"%b%bContent-Length: %d\r\n\r\n" % (head, extra, length)


def test_limits_on_size_and_slow_senders_and_idle_connections(yard, mock_worker, link_tls):
    frontend = yard.frontend(mock_worker, link_tls=link_tls, body_size=1000, body_timeout=0.2, keep_alive=1)
    address = ("127.0.0.1", frontend.wait_for_workers().options.port)

    def first_line(sent):
        with socket.create_connection(address, timeout=60) as connection:
            connection.sendall(sent)
            return connection.makefile("rb").readline()

    assert b" 413 " in first_line(post_head(1001))
    assert b" 408 " in first_line(post_head(10) + b"{")
    assert b" 100 " in first_line(post_head(10, b"Expect: 100-continue\r\n"))
    bomb = gzip.compress(b" " * 10**5)
    assert b" 413 " in first_line(post_head(len(bomb), b"Content-Encoding: gzip\r\n") + bomb)
    assert first_line(b"POST /v1/comple") == b""


def test_a_connection_is_reused_and_outlasts_the_pools_of_proxies(mock_frontend):
    body = b'{"prompt": "x", "stream": true}'
    with socket.create_connection(("127.0.0.1", mock_frontend.options.port), timeout=60) as connection:
        lines = connection.makefile("rb")
        for _ in range(2):
            connection.sendall(post_head(len(body)) + body)
            assert b" 200 " in next(line for line in lines if line.startswith(b"HTTP"))
            assert next(line for line in lines if line == b"0\r\n")
    # The longest of the common pools is that of Google's load balancer.
    assert mock_frontend.options.keep_alive > 600


def test_a_huge_prompt_and_a_client_that_does_not_read_stall_no_other_stream(yard):
    worker = yard.mock_worker(
        "--step-ms=1",
        "--prefill-us=0",
        "--max-model-len=2000000",
        "--max-num-batched-tokens=2000000",
        "--cache-blocks=200000",
        "--tokens-per-step=100",
    )
    frontend = yard.frontend(worker).wait_for_workers()
    # Each chunk repeats the long id, so the limit on unread bytes is soon reached.
    endless = {
        "prompt": "x",
        "stream": True,
        "ignore_eos": True,
        "max_tokens": 10**6,
        "request_id": "i" * 50_000,
    }
    with frontend.client.stream("POST", TEXT, json=endless):
        huge = frontend.complete("word " * 200_000, max_tokens=1)
        assert huge.json()["usage"]["prompt_tokens"] == 1_000_000
        with frontend.stream("y", max_tokens=50) as stream:
            assert streamed_text(list(stream))
        eventually(lambda: frontend.metric("tokenyard_requests_total", status="499") == 1)
    eventually(lambda: worker.engine.activity().running == 0)


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [*HELLO, {"role": "function", "name": "now", "content": None}]},
        {"messages": HELLO, "documents": [{"title": "Tides", "image": "chart.png", "audio": "none"}]},
        {"messages": [*HELLO, {"role": "assistant", "content": "Hi", "audio": {"id": "1"}}]},
        {"messages": [replayed('{"face": "\\ud83d\\ude42"}')]},
    ],
    ids=["function", "documents", "audio", "surrogates"],
)
def test_what_only_looks_wrong_is_answered(mock_frontend, body):
    reply = mock_frontend.client.post(CHAT, json=body | {"max_tokens": 1})
    assert reply.status_code == 200, reply.text


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_anthropics_routes_have_its_error_shape(mock_frontend, path):
    reply = mock_frontend.client.post(path, json={"model": "other", "messages": HELLO})
    assert (reply.status_code, reply.json()["type"]) == (404, "error")
    assert reply.json()["error"]["type"] == "not_found_error"
