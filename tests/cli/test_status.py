"""`status`, on what a stand-in for kubectl gives."""

import json
import os

import pytest

from tests.support.operator import resource
from tests.support.simulation import Simulation


def pod(role):
    containers = [{"ready": True, "restartCount": 0, "state": {"running": {}}}]
    metadata = {"name": f"chat-{role}", "labels": {"tokenyard.dev/role": role}}
    return {"metadata": metadata, "spec": {}, "status": {"containerStatuses": containers}}


@pytest.mark.parametrize(
    ("roles", "code", "words"),
    [(["frontend", "workers"], 0, "chat: Ready"), (["frontend"], 1, "stale"), (["workers"], 1, "stale")],
)
def test_a_status_that_the_pods_belie_is_called_stale(cli, tmp_path, roles, code, words):
    result = status(cli, tmp_path, Simulation(), roles)
    assert result.exit_code == code and words in result.stdout


def test_it_shows_why_the_engine_tokenizes_and_what_that_costs(cli, tmp_path):
    cluster = Simulation(model="org/first")
    capabilities = {"tasks": ["generate"], "tokenizer": "engine", "resume": True}
    cluster.new_report = {"capabilities": capabilities, "tokenizerFallback": "--enable-log-requests is set"}
    shown = " ".join(status(cli, tmp_path, cluster.apply(), ["frontend", "workers"]).stdout.split())
    assert "--enable-log-requests is set" in shown and "slower" in shown and "resume" in shown


def status(cli, tmp_path, cluster, roles):
    body = resource() | {"metadata": {"generation": 1}, "status": cluster.status}
    (tmp_path / "resource").write_text(json.dumps(body))
    (tmp_path / "pods").write_text(json.dumps({"items": [pod(role) for role in roles]}))
    (tmp_path / "kubectl").write_text('#!/bin/sh\ncase "$*" in *pods*) cat pods ;; *) cat resource ;; esac\n')
    (tmp_path / "kubectl").chmod(0o755)
    return cli("status", "chat", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
