"""Finding the model, against a local hub."""

import os
import socket
import sys
from argparse import Namespace
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import pytest
from huggingface_hub import ResolvedRevision

from scripts.cluster.hub import GATED_TOKEN
from scripts.models import commit
from tests.support.adapters import write_adapter
from tests.support.cluster import SCRIPTS, run
from tests.support.engines import MODEL, VLLM_ENVIRONMENT, VLLM_FLAGS, launch_bridge
from tests.support.processes import Process, eventually, free_port
from tokenyard_api.failures import EngineFailure

pytestmark = pytest.mark.vllm

# A mirror whose look-ups are newer than its files.
AHEAD = f"""
import runpy, sys
from aiohttp import web

@web.middleware
async def ahead(request, handler):
    if handler.__name__ == "describe" and request.match_info.get("revision", "main") == "main":
        return web.json_response({{"id": "org/sql", "sha": "d" * 40}})
    return await handler(request)

app = web.Application(middlewares=[ahead])
app.add_routes(runpy.run_path({str(SCRIPTS / "hub.py")!r})["ROUTES"])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1].split(":")[1]))
"""


@contextmanager
def serving(folder, env=None, program=(str(SCRIPTS / "hub.py"),)):
    port = free_port()
    with Process(["python3", *program, f"127.0.0.1:{port}"], folder / "log", env):
        eventually(lambda: socket.create_connection(("127.0.0.1", port)), tolerate=(OSError,)).close()
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def hub(tmp_path_factory, thinking_model):
    """It serves the Hugging Face cache, which `thinking_model` has filled."""
    with serving(tmp_path_factory.mktemp("hub")) as url:
        yield url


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


def test_vllm_loads_the_pinned_commit_after_the_branch_has_moved(tmp_path, thinking_model):
    other = "tokenyard/gated"
    program = f"""
from tokenyard_api.options import BridgeOptions
from tokenyard_worker.bridge import hub
from tokenyard_worker.bridge.compat import config

options, flags = BridgeOptions(model={MODEL!r}), [*{VLLM_FLAGS!r}, "--hf-config-path={other}"]
args = config.parse_flags(options, flags, hub.find_model(options, flags))
model = config.engine_config(args, "127.0.0.1:1").model_config
print(model.revision.resolved, model.tokenizer_revision.resolved)
"""
    with serving(tmp_path, program=("-c", AHEAD)) as url:
        env = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path), "HF_TOKEN": GATED_TOKEN}
        env |= VLLM_ENVIRONMENT | {"TOKENYARD_COMMIT": commit(MODEL)}
        loaded = run(sys.executable, "-c", program, env=os.environ | env).stdout
    assert loaded.split()[-2:] == [commit(MODEL)] * 2


@pytest.mark.parametrize(
    ("asked", "given", "expected"),
    [
        (None, {}, None),
        (None, {"tokenizer": "org/model"}, "c" * 40),
        (None, {"tokenizer": "org/other"}, "main"),
        ("v2", {"tokenizer": "org/other"}, "v2"),
        ("v2", {"tokenizer": "org/other", "tokenizer_revision": "v1"}, "v1"),
    ],
)
def test_another_repositorys_tokenizer_is_not_sought_at_the_models_commit(asked, given, expected):
    from tokenyard_worker.bridge.compat.revisions import _pin_model as pin

    unset = dict.fromkeys(("tokenizer", "tokenizer_revision", "hf_config_path"))
    args = Namespace(**unset | given, model="org/model", revision=asked)
    pin(args, ResolvedRevision("c" * 40, asked))
    assert (args.revision, args.tokenizer_revision) == ("c" * 40, expected)


def test_a_revision_from_a_config_file_is_refused_and_not_overridden():
    from tokenyard_worker.bridge.compat.revisions import _pin_model as pin

    with pytest.raises(EngineFailure, match="Set the revision v2 in the field"):
        pin(Namespace(revision="v2"), ResolvedRevision("c" * 40))


def test_an_adapter_is_downloaded_at_its_revision(tmp_path):
    repository, commit = tmp_path / "served/models--org--sql", "c" * 40
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    write_adapter(repository / "snapshots" / commit)
    # The mirror takes a file's hash from the name of what it links to.
    for file in list((repository / "snapshots" / commit).iterdir()):
        file.symlink_to(file.rename(repository / sha256(file.read_bytes()).hexdigest()))
    find = "import sys, tokenyard_worker.bridge.hub as hub; print(hub.find_adapter(sys.argv[1]))"
    with serving(tmp_path, {"HF_HUB_CACHE": str(tmp_path / "served")}, ("-c", AHEAD)) as url:
        env = os.environ | {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "own"), "HF_HUB_OFFLINE": "0"}
        latest, found, absent = (
            run(sys.executable, "-c", find, "org/sql" + suffix, env=env, check=False)
            for suffix in ("", f"@{commit}", "@v9")
        )
    assert latest.stdout == found.stdout, latest.stderr
    assert Path(found.stdout.strip(), "adapter_model.safetensors").is_file(), found.stderr
    assert "org/sql has no revision v9" in absent.stderr
