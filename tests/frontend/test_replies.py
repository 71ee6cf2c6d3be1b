"""What a client gets from a healthy deployment."""

import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.frontends import events, streamed_text
from tests.support.processes import eventually
from tokenyard_worker.mock.model import Model

MODEL = Model()
HELLO = [{"role": "user", "content": "Hello"}]


def expected(prompt, tokens, seed=None):
    """A character that the last token leaves incomplete is never sent."""
    return MODEL.expected_text(prompt, tokens, seed).rstrip("\ufffd")


@pytest.fixture
def client(mock_frontend):
    with openai.OpenAI(base_url=f"{mock_frontend.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_a_chat_is_the_same_streamed_and_whole(client):
    whole = client.chat.completions.create(model="m", messages=HELLO, max_tokens=100)
    chunks = list(client.chat.completions.create(model="m", messages=HELLO, max_tokens=100, stream=True))
    assert whole.choices[0].message.content == expected(HELLO, 100)
    assert not expected(HELLO, 100).isascii()
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected(HELLO, 100)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks if c.choices[0].finish_reason] == ["length"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(MODEL.encode_chat(HELLO)), 100)


def test_a_chat_without_max_tokens_runs_to_its_end(client):
    whole = client.chat.completions.create(model="m", messages=HELLO)
    assert whole.usage.completion_tokens > 256
    assert whole.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("include_usage", [True, False])
def test_usage_is_the_last_chunk_only_if_asked_for(mock_frontend, include_usage):
    with mock_frontend.stream("Hi", max_tokens=5, stream_options={"include_usage": include_usage}) as stream:
        *chunks, done = stream
    assert done == "[DONE]"
    totals = [(c["choices"], c["usage"]) for c in chunks if "usage" in c or not c["choices"]]
    assert totals == [([], {"prompt_tokens": 2, "completion_tokens": 5, "total_tokens": 7})] * include_usage
    assert ("usage" in chunks[-1]) == include_usage


def test_each_prompt_and_choice_has_its_own_index_and_seed(mock_frontend):
    body = {"n": 2, "seed": 7, "max_tokens": 20}
    wanted = [expected(prompt, 20, seed) for prompt in ("a", "b") for seed in (7, 8)]
    assert [
        choice["text"] for choice in mock_frontend.complete(["a", "b"], **body).json()["choices"]
    ] == wanted
    with mock_frontend.stream(["a", "b"], **body) as stream:
        chunks = list(stream)
    assert [streamed_text(chunks, index) for index in range(4)] == wanted


def test_a_stop_string_ends_the_answer_and_frees_the_engine(mock_frontend, mock):
    text = expected("Hi", 50)
    stop = text[20:32]
    choice = mock_frontend.complete("Hi", stop=stop, max_tokens=8000, ignore_eos=True).json()["choices"][0]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text[:20], "stop", stop)
    eventually(lambda: mock.activity().running == 0)


def test_cached_tokens_are_counted_also_when_a_stop_string_ends_the_answer(mock_frontend):
    prompt, counts = "A prompt that fills four blocks of the cache, and a little more than that.", []
    for _ in range(2):
        before = mock_frontend.metric("tokenyard_cached_tokens_total")
        reply = mock_frontend.complete(prompt, stop=expected(prompt, 50)[5:15], max_tokens=8000)
        assert reply.json()["choices"][0]["stop_reason"]
        counts.append(mock_frontend.metric("tokenyard_cached_tokens_total") - before)
    assert counts == [0, 64]


def test_a_long_reply_with_logprobs_begins_as_a_short_one_does(mock_frontend):
    """Only the long one is written in a thread."""
    short, long = (
        mock_frontend.complete("Hi", max_tokens=tokens, logprobs=2).json()["choices"][0]["logprobs"]
        for tokens in (20, 200)
    )
    assert {len(values) for values in long.values()} == {200}
    assert {name: values[:20] for name, values in long.items()} == short


def test_an_error_before_the_first_token_is_an_http_error_also_in_a_stream(mock_frontend):
    reply = mock_frontend.complete("[mock: fail after=0 code=INVALID_ARGUMENT message=no]", stream=True)
    assert (reply.status_code, reply.headers["content-type"]) == (400, "application/json")
    assert reply.json()["error"]["message"] == "no"


def test_a_later_error_is_an_event_that_clients_raise(mock_frontend, client):
    prompt = "[mock: fail after=3 code=UNKNOWN message=broken]"
    before = mock_frontend.metric("tokenyard_requests_total", status="500")
    with mock_frontend.stream(prompt) as stream:
        *chunks, error, done = stream
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    assert (error["error"]["message"], error["error"]["code"], done) == ("broken", 500, "[DONE]")
    eventually(lambda: mock_frontend.metric("tokenyard_requests_total", status="500") == before + 1)
    with pytest.raises(openai.APIError, match="broken"):
        list(
            client.chat.completions.create(
                model="m", messages=[{"role": "user", "content": prompt}], stream=True
            )
        )


@pytest.mark.parametrize("stream", [b"true", b"false"])
def test_a_client_that_hangs_up_frees_its_place(mock_frontend, mock, stream):
    body = b'{"prompt": "[mock: hold after=2]", "n": 3, "stream": %b}' % stream
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", mock_frontend.options.port)) as connection:
        connection.sendall(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        eventually(lambda: mock.activity().running == 3)
        assert mock_frontend.report().running == 3
    eventually(lambda: mock.activity().running == 0)
    assert mock_frontend.report().running == 0


def test_an_http_1_0_proxy_gets_events_without_chunk_framing(mock_frontend):
    body = b'{"prompt": "Hi", "stream": true}'
    head = b"POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: %d" % len(
        body
    )
    with socket.create_connection(("127.0.0.1", mock_frontend.options.port)) as connection:
        connection.sendall(head + b"\r\n\r\n" + body)
        lines = connection.makefile("rb").read().partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert all(line.startswith(b"data: ") for line in lines[:-1])
    assert lines[-2:] == [b"data: [DONE]", b""]


def test_hundreds_of_streams_share_the_link_without_mixing(mock_frontend):
    def ask(number):
        with mock_frontend.stream(f"prompt {number}", max_tokens=12) as stream:
            return streamed_text(list(stream))

    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(ask, range(200))) == [expected(f"prompt {n}", 12) for n in range(200)]


def test_the_request_id_comes_back_and_reaches_the_log_without_the_prompt(mock_frontend):
    body = {"prompt": "a private matter", "stream": True}
    with mock_frontend.client.stream(
        "POST", "/v1/completions", json=body, headers={"X-Request-Id": 'a "b'}
    ) as reply:
        assert reply.headers["X-Request-Id"] == 'a "b'
        assert {chunk["id"] for chunk in events(reply) if chunk != "[DONE]"} == {'cmpl-a "b'}
    eventually(lambda: r'"request_id":"a \"b"' in mock_frontend.output().replace('": "', '":"'))
    assert "private" not in mock_frontend.output()


def test_models_health_and_version(mock_frontend, client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == ("m", 8192)
    assert mock_frontend.client.get("/health").status_code == 200
    assert mock_frontend.client.get("/version").json()["version"]
    assert mock_frontend.report().workers[0].capabilities.tokenizer == "frontend"


def test_a_preflight_allows_the_headers_that_it_asks_for(mock_frontend):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    reply = mock_frontend.client.options("/v1/completions", headers={"Origin": "http://localhost", **asked})
    assert reply.headers["Access-Control-Allow-Origin"] == "*"
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization"


def test_native_generate_needs_its_capability_and_the_sidecar_guards_it(
    mock_frontend, mock_worker, yard, link_tls
):
    def generate(frontend, **sampling):
        return frontend.client.post(
            "/inference/v1/generate", json={"token_ids": [5], "sampling_params": sampling}
        )

    off = generate(mock_frontend, max_tokens=3)
    assert off.status_code == 501 and "nativeGenerate" in off.text
    ahead_of_its_workers = yard.frontend(
        mock_worker, link_tls=link_tls, native_generate=True
    ).wait_for_workers()
    choice = generate(ahead_of_its_workers, max_tokens=3, logprobs=1).json()["choices"][0]
    assert (
        choice["token_ids"] == [e["token_id"] for e in choice["logprobs"]["content"]] == MODEL.answer([5], 3)
    )
    refused = generate(ahead_of_its_workers, max_tokens=3, top_k=2)
    assert (refused.status_code, refused.json()["error"]["param"]) == (501, "top_k")
