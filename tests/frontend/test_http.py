"""What browsers, proxies and load balancers need of the API port."""

import gzip
import json
import sys
import time
import zlib
from pathlib import Path

import pytest

from tests.support import raw_http
from tests.support.frontends import events, streamed_text
from tests.support.processes import eventually, free_port

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
JSON = {"Content-Type": "application/json"}


def from_origin(frontend, origin, **headers):
    """The statuses of a preflight and of the request, which must agree on whether the page may read them."""
    headers["Origin"] = origin
    preflight = frontend.client.options(TEXT, headers=headers | {"Access-Control-Request-Method": "POST"})
    reply = frontend.client.post(TEXT, json={"prompt": "x"}, headers=headers)
    assert preflight.status_code == reply.status_code
    for answer in (preflight, reply):
        assert ("Access-Control-Allow-Origin" in answer.headers) == answer.is_success
        assert answer.is_success or "frontend.allowedOrigins" in answer.json()["error"]["message"]
    return reply.status_code


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("https://site.example", 403),
        ("null", 403),
        ("http://localhost.site.example", 403),
        ("http://127.0.0.1.site.example:8000", 403),
        ("http://[", 403),
        ("http://localhost:3000", 200),
        ("https://127.0.0.1", 200),
        ("http://[::1]:5173", 200),
        ("vscode-webview://abc", 200),
    ],
)
def test_without_keys_only_local_pages_may_call(mock_frontend, origin, status):
    assert from_origin(mock_frontend, origin) == status


def test_a_page_that_points_its_own_name_at_the_frontend_is_refused(mock_frontend):
    assert from_origin(mock_frontend, "http://site.example:8000", Host="site.example:8000") == 403


@pytest.mark.parametrize(
    ("keyed", "listed", "statuses"),
    [
        (False, ("https://App.example:443/",), [200, 403]),
        (False, ("*",), [200, 200]),
        (True, (), [200, 200]),
        (True, ("https://app.example",), [200, 403]),
    ],
)
def test_keys_or_a_list_admit_other_pages(yard, mock_worker, link_tls, tmp_path, keyed, listed, statuses):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/caller").write_text("key")
    options = {"allowed_origin": listed, "api_keys": str(tmp_path / "keys") if keyed else None}
    frontend = yard.frontend(mock_worker, link_tls=link_tls, **options).wait_for_workers()
    origins = ("https://app.example", "https://app.example:8443")
    assert [from_origin(frontend, origin, Authorization="Bearer key") for origin in origins] == statuses


def test_health_in_an_outage_names_no_worker(yard):
    address = f"127.0.0.1:{free_port()}"
    frontend = yard.frontend(workers=(address,)).wait_for_workers(0)
    eventually(lambda: frontend.status.get("/ready").is_success)
    for path in ("/health", "/ping"):
        reply = frontend.client.get(path)
        assert reply.status_code == 503
        assert reply.json()["error"]["message"].isalpha()


def test_a_long_cookie_is_taken_and_a_longer_head_is_not_quoted(mock_frontend):
    assert mock_frontend.client.get("/v1/models", headers={"Cookie": "a=" + "b" * 10_000}).is_success
    one_long = ["Cookie: " + "secret" * 11_000]
    many = [f"X-{n}: secret" for n in range(200)]
    together = [f"X-{n}: {'secret' * 200}" for n in range(60)]
    for headers in (one_long, many, together):
        with raw_http.connect(mock_frontend, raw_http.head(0, *headers)) as connection:
            error = raw_http.error_of(connection)
        assert error["code"] == 431 and "secret" not in error["message"]


def test_a_head_that_never_ends_is_refused_at_the_limit(mock_frontend):
    lines = b"".join(b"X-%d: %b\r\n" % (n, b"v" * 1000) for n in range(66))
    with raw_http.connect(mock_frontend, b"GET /v1/models HTTP/1.1\r\n" + lines, timeout=20) as connection:
        assert raw_http.error_of(connection)["code"] == 431


@pytest.mark.parametrize(
    "sent", [b"secret\r\n\r\n", b"GET / HTTP/1.1\r\nAuthorization secret\r\n\r\n", b"\x16\x03\x01secret"]
)
def test_what_is_not_http_gets_an_error_object_that_quotes_nothing(mock_frontend, sent):
    with raw_http.connect(mock_frontend, sent) as connection:
        error = raw_http.error_of(connection)
    assert error["code"] == 400 and "secret" not in error["message"]


def test_a_bad_chunk_size_gets_400(mock_frontend):
    head = raw_http.head(None, "Transfer-Encoding: chunked", "Expect: 100-continue")
    with raw_http.connect(mock_frontend, head, timeout=20) as connection:
        assert b" 100 " in connection.recv(100)
        connection.sendall(b"1\r\n{\r\nzz\r\n")
        assert raw_http.error_of(connection)["code"] == 400


@pytest.mark.parametrize(
    ("encoding", "compress"), [("zstd", zstd.compress), ("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_compressed_body_is_read_and_a_damaged_one_is_named(mock_frontend, encoding, compress):
    def send(content):
        return mock_frontend.client.post(TEXT, content=content, headers=JSON | {"Content-Encoding": encoding})

    packed = compress(json.dumps({"prompt": "x", "unknown": "y" * 3_000_000}).encode())
    assert send(packed).json()["choices"] == mock_frontend.complete("x").json()["choices"]
    for damaged in (packed[: len(packed) // 2], b'{"prompt": "x"}'):
        error = send(damaged).json()["error"]
        assert error["code"] == 400 and encoding in error["message"]


def test_an_encoding_that_is_not_read_is_named(mock_frontend):
    reply = mock_frontend.client.post(TEXT, content=b"x", headers=JSON | {"Content-Encoding": "br"})
    assert reply.status_code == 415 and "zstd" in reply.json()["error"]["message"]


def test_a_trailing_slash_is_ignored(mock_frontend):
    assert mock_frontend.client.post(f"{CHAT}/", json={"messages": HELLO, "max_tokens": 1}).is_success
    assert mock_frontend.client.get("/v1/models/").json()["object"] == "list"


def test_a_model_is_found_by_its_name_and_has_vllms_fields(yard):
    name = "org/model-1.5"
    client = yard.frontend(yard.mock_worker(served_name=name), served_name=name).wait_for_workers().client
    (listed,) = client.get("/v1/models").json()["data"]
    assert listed["permission"][0]["object"] == "model_permission"
    assert (
        client.get(f"/v1/models/{name}").json() == client.get("/v1/models/org%2Fmodel-1.5").json() == listed
    )
    absent = client.get("/v1/models/other")
    assert absent.status_code == 404 and name in absent.json()["error"]["message"]


def test_an_anthropic_client_gets_the_requests_id(mock_frontend):
    import anthropic

    client = anthropic.Anthropic(base_url=mock_frontend.url, api_key="none", max_retries=0)
    with pytest.raises(anthropic.NotFoundError) as refused:
        client.messages.create(model="other", max_tokens=1, messages=HELLO)
    assert refused.value.request_id == refused.value.response.headers["X-Request-Id"]


def test_every_route_is_served_under_the_path_prefix_too(yard, mock_worker, link_tls):
    client = yard.frontend(mock_worker, link_tls=link_tls, path_prefix="/v1").wait_for_workers().client
    for prefix in ("/v1", ""):
        assert client.post(prefix + TEXT, json={"prompt": "x"}).is_success
        assert all(client.get(prefix + path).is_success for path in ("/health", "/v1/models", "/v1/models/m"))
    assert client.get("/v1/openapi.json").json()["servers"] == [{"url": "/v1"}]
    assert client.post("/v1/v1/messages", json={"model": "other"}).json()["type"] == "error"
    assert client.get("/v1health").status_code == 404


def test_a_stream_that_waits_gets_its_head_and_comments_and_then_its_answer_or_error(yard):
    """One request runs, one is queued behind it, and one is held by a frontend that has no worker."""
    busy = yard.frontend(yard.mock_worker("--max-num-seqs=1")).wait_for_workers()
    empty = yard.frontend(workers=(), scales_to_zero=True, wait_for_worker=18).wait_for_workers(0)
    chat = {"messages": HELLO, "stream": True, "max_tokens": 5}
    with (
        raw_http.connect(
            busy, raw_http.request({"prompt": "[mock: hold after=3]", "stream": True})
        ) as running,
        raw_http.connect(empty, raw_http.request(chat, CHAT), timeout=30) as held,
    ):
        paused = raw_http.response(running)
        with busy.client.stream("POST", CHAT, json=chat, timeout=30) as queued:
            assert queued.status_code == 200
            assert next(line for line in paused if line.startswith(b":"))
            paused.close()
            running.close()
            *chunks, done = events(queued)
        assert done == "[DONE]"
        whole = busy.client.post(CHAT, json=chat | {"stream": False}).json()
        assert streamed_text(chunks) == whole["choices"][0]["message"]["content"]

        reply = raw_http.response(held)
        comment, error, done = reply.read().decode().strip().split("\n\n")
        assert (reply.status, comment[0], done) == (200, ":", "data: [DONE]")
        assert json.loads(error.removeprefix("data: "))["error"]["code"] == 503
    eventually(lambda: empty.metric("tokenyard_requests_total", status="503") == 1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_quiet_connection_gets_tcp_keep_alive_within_a_minute(mock_frontend):
    def timer(connection):
        """The kind of the server side's timer, and its hundredths of a second."""
        ends = [f"0100007F:{port:04X}" for port in (mock_frontend.options.port, connection.getsockname()[1])]
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
        kind, left = next(row[5] for row in rows if row[1:3] == ends).split(":")
        return int(kind), int(left, 16)

    with raw_http.connect(mock_frontend) as connection:
        eventually(lambda: timer(connection)[0] == 2, timeout=10)
        time.sleep(0.1)
        assert timer(connection)[1] <= 6000
