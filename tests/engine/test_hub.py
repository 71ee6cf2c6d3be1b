"""Finding the model, against a local hub."""

import socket

import pytest

from tests.support.engines import MODEL, launch_bridge
from tests.support.processes import Process, eventually, free_port

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def hub(tmp_path_factory, pytestconfig, thinking_model):
    """It serves the Hugging Face cache, which `thinking_model` has filled."""
    port = free_port()
    command = ["python3", str(pytestconfig.rootpath / "scripts/cluster/hub.py"), f"127.0.0.1:{port}"]
    with Process(command, tmp_path_factory.mktemp("hub") / "log"):
        eventually(lambda: socket.create_connection(("127.0.0.1", port)), tolerate=(OSError,)).close()
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "nobody/nothing"}, "ModelNotFound: nobody/nothing does not exist"),
        ({"model": MODEL, "revision": "v9"}, f"ModelNotFound: {MODEL} has no revision v9"),
        ({"model": "tokenyard/gated"}, "ModelGated: tokenyard/gated is gated"),
        ({"model": "tokenyard/gated", "preflight": True}, "ModelGated: tokenyard/gated is gated"),
        ({"model": "/no/such/folder"}, "ModelNotFound: The path /no/such/folder"),
    ],
)
def test_a_model_that_cannot_be_had_is_named(hub, tmp_path, options, message):
    env = {"HF_ENDPOINT": hub, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    with launch_bridge(tmp_path, env=env, **options) as server:
        assert server.process.popen.wait(300) == 1
    assert server.termination_log.read_text().startswith(message)
