"""The multipart forms of the speech routes."""

import json

import pytest

from tests.support.frontends import Yard
from tests.support.processes import eventually
from tests.support.scripted import ScriptedWorker
from tokenyard_api.stubs.link_pb2 import HttpReply

PATH = "/v1/audio/transcriptions"
AUDIO = bytes(range(256)) * 1000 + b"\r\n--"
FILE = {"file": ("a.wav", AUDIO)}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("forms")) as yard:
        worker = yard.enter_context(ScriptedWorker(lambda _: [HttpReply(status=200, body=b"{}")]))
        frontend = yard.frontend(worker, task="transcribe", body_size=2**20).wait_for_workers()
        yield frontend.client, worker, frontend


def test_the_worker_gets_the_file_and_the_fields_unchanged(served):
    client, worker, _ = served
    fields = {"model": "m", "prompt": "東京\r\n", "timestamp_granularities[]": ["word", "segment"]}
    assert client.post(PATH, data=fields | {"stream": "False"}, files=FILE).is_success
    assert (json.loads(worker.forwarded[-1].body), worker.forwarded[-1].file) == (
        fields | {"stream": False},
        AUDIO,
    )


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"json": {}}, 400, "multipart/form-data"),
        ({"files": {"sound": ("a.wav", b"x")}}, 400, "`file` is required"),
        ({"files": [*FILE.items()] * 2}, 400, "one `file`"),
        ({"files": {"file": bytes(2**20 + 1)}}, 413, "bodySize"),
        ({"files": FILE, "data": {"prompt": "a" * 70_000}}, 413, "65536 bytes"),
        ({"files": FILE, "data": {str(number): "a" for number in range(70)}}, 413, "64 fields"),
        ({"files": FILE, "data": {"prompt": b"\xff"}}, 400, "UTF-8"),
        ({"files": FILE, "data": {"vllm_xargs": "{}"}}, 400, "vllm_xargs"),
        ({"files": FILE, "data": {"model": "other"}}, 404, "does not exist"),
        (
            {"content": b"--x\r\nno head", "headers": {"Content-Type": "multipart/form-data; boundary=x"}},
            400,
            "malformed",
        ),
        ({"content": b"a", "headers": {"Content-Type": "multipart/form-data"}}, 400, "malformed"),
    ],
)
def test_a_bad_form_gets_an_error_that_names_the_cause(served, request_, status, cause):
    reply = served[0].post(PATH, **request_)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), reply.text


def test_a_malformed_header_stays_out_of_the_log(served):
    client, _, frontend = served
    form = b'--x\r\nContent-Disposition: form-data; name="file"; filename=my secret.ogg\r\n\r\na\r\n--x--\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=x", "X-Request-Id": "odd"}
    assert client.post(PATH, content=form, headers=headers).status_code == 400
    eventually(lambda: '"odd"' in frontend.output())
    assert "secret" not in frontend.output()
