"""The CLI, against real pods."""

import sys

import pytest
import yaml

from tests.support.cluster import ROOT
from tests.support.processes import Process, eventually
from tokenyard_worker.mock.model import Model

pytestmark = pytest.mark.node

EXAMPLES = ROOT / "manifests/examples"


def test_the_cli_follows_a_deployment_from_trouble_to_a_chat(node, plugin, stream, tmp_path):
    resource = yaml.safe_load((EXAMPLES / "mock.yaml").read_text())
    resource["spec"] |= {"frontend": {"replicas": 1}, "credentials": {"huggingFace": {"secret": "hub"}}}
    with node.namespace() as namespace:
        here = f"--namespace={namespace}"
        missing = plugin("status", "mock", here)
        assert missing.returncode == 1
        assert "not found" in missing.stderr

        node.apply(resource, namespace=namespace)
        watch = [
            node.state / "enter",
            sys.executable,
            "-m",
            "tokenyard_cli",
            "status",
            "mock",
            "--watch",
            here,
        ]
        with Process(watch, tmp_path / "watch.txt") as watcher:
            eventually(lambda: "SecretMissing" in watcher.output(), timeout=180)
            assert plugin("status", "mock", here).returncode == 1
            early = plugin("chat", "mock", "Hello", here)
            assert early.returncode == 1
            assert "SecretMissing" in early.stderr

            node.kubectl("create", "secret", "generic", "hub", "--from-literal=token=x", here)
            eventually(lambda: "mock: Ready" in watcher.output(), timeout=600)

        status = plugin("status", "mock", here)
        assert status.returncode == 0
        for fact in ("tasks=generate", "1/1", "mock-workers-", "mock-frontend-"):
            assert fact in status.stdout

        question = "What is the capital of France?"
        answer = Model().expected_text([{"role": "user", "content": question}], 12)
        assert plugin("chat", "mock", "--max-tokens=12", here, input=question).stdout == f"{answer}\n"
        assert "".join(stream("mock", "mock", namespace)) == answer
