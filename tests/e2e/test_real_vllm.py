"""The README's deployment on real vLLM in real pods, from `kubectl apply` to `delete`. In this order."""

import os
import re
import shlex

import httpx
import pytest

from tests.support.adapters import write_adapter
from tests.support.cluster import MODEL, ROOT, run
from tests.support.operator import Kube
from tests.support.operator_node import answer, claim, complete, mock, steady_client
from tests.support.processes import Process, eventually, free_port
from tests.support.programs import litellm_command
from tokenyard_api.resource import KIND

pytestmark = [pytest.mark.node, pytest.mark.vllm]

EXAMPLE = ROOT / "manifests/examples/cpu.yaml"
KINDS = "all,secrets,configmaps,networkpolicies,poddisruptionbudgets,endpointslices"
TRY, INSTALL, SERVE = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def everything(node):
    return set(node.kubectl("get", KINDS, "-o", "name").split())


@pytest.fixture(scope="module")
def before(node):
    yield everything(node)
    node.kubectl("delete", KIND, "--all")


@pytest.fixture
def default(node_admin):
    return Kube(node_admin.http, "default")


def test_the_readmes_commands_stream_an_answer(node, before, tmp_path):
    """Other tests run what its `make` targets do, and this node has the chart already."""
    for line in (TRY + INSTALL).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        dry = (
            node.run(*words, "--dry-run=client", cwd=ROOT)
            if words[0] == "helm"
            else run(*words, "-n", cwd=ROOT)
        )
        assert dry.stdout
    on_cpu = SERVE.replace("\nEOF", "\n  workers: {gpus: 0}\nEOF")
    with Process([node.state / "enter", "bash", "-ec", on_cpu], tmp_path / "output") as shell:
        assert shell.popen.wait(800) == 0, shell.output()
    assert '"delta":{"content":"Hello"}' in shell.output() and "data: [DONE]" in shell.output()


def test_the_openai_client_streams_from_the_service_and_every_image_needed_the_pull_secret(node, stream):
    node.kubectl("apply", "-f", EXAMPLE)
    node.wait_ready("chat")
    pieces = stream("chat", MODEL)
    assert "".join(pieces).startswith("The capital of France is Paris") and len(pieces) > 1
    pods = node.get("pods", "-l", "tokenyard.dev/deployment=chat")["items"]
    # Each of them had to pull from the registry, which demands the password.
    assert [pod["spec"]["containers"][0]["imagePullPolicy"] for pod in pods] == ["Always"] * 3
    assert all(pod["spec"]["imagePullSecrets"] for pod in pods)


@pytest.mark.exhaustive
def test_litellm_puts_two_deployments_behind_one_url(node, default, tmp_path):
    default.create(mock("mock", model="mock"))
    port, config = free_port(), ROOT / "manifests/integrations/litellm/config.yaml"
    command = [
        node.state / "enter",
        litellm_command(),
        "--config",
        config,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    environment = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "NO_PROXY": "*", "no_proxy": "*"}
    with Process(command, tmp_path / "log", environment | {"LITELLM_MASTER_KEY": "sk-sesame"}) as proxy:
        default.wait("mock", "Ready", timeout=400)

        def through_proxy(model):
            proxy.check_running()
            with node.network():
                reply = complete(
                    f"http://127.0.0.1:{port}", model, headers={"Authorization": "Bearer sk-sesame"}
                )
            return reply.raise_for_status().json()["choices"][0]["text"]

        for name, model in (("chat", MODEL), ("mock", "mock")):
            text = eventually(lambda n=name: through_proxy(n), 300, 1, tolerate=(httpx.ConnectError,))
            assert text == answer(node, default, name, model)
    default.delete(KIND, "mock")


@pytest.mark.exhaustive
def test_a_request_wakes_it_from_zero(node, default):
    default.edit("chat", workers={"autoscaling": {"min": 0, "max": 1, "idleAfter": "5s"}})
    default.wait("chat", "Ready", "Idle", timeout=400)
    workers = default.get(KIND, "chat")["status"]["selector"]
    eventually(lambda: not default.list("Pod", labelSelector=workers), 300, 0.5)
    assert "Paris" in answer(node, default, "chat", MODEL)
    default.edit("chat", workers={"autoscaling": {"idleAfter": "1h"}})


@pytest.mark.exhaustive
def test_a_rollout_fails_no_request_and_adapters_then_come_and_go_without_one(
    node, default, tmp_path_factory
):
    (folder := tmp_path_factory.mktemp("cache")).chmod(0o777)
    write_adapter(folder / "noise")
    claim(default, f"cache-{os.getpid()}", folder)
    noise = {"name": "noise", "source": "/var/cache/tokenyard/noise"}
    with steady_client(node, default, "chat", MODEL):
        default.edit("chat", capabilities={"lora": True}, cache={"claim": f"cache-{os.getpid()}"})
        default.wait("chat", "Ready", timeout=800)
        pods = default.pods("chat").keys()

        default.edit("chat", adapters=[noise, {"name": "absent", "source": "org/absent"}])
        assert "org/absent does not exist" in default.wait("chat", "Stalled", "AdapterFailed")["message"]
        default.edit("chat", adapters=[noise])
        default.wait("chat", "Ready")
        assert default.get(KIND, "chat")["status"]["adapters"] == [{"name": "noise", "loaded": 1}]
        assert answer(node, default, "chat", "noise") != answer(node, default, "chat", MODEL)

        default.edit("chat", adapters=None)
        default.wait("chat", "Ready")
        url = node.url("chat")
        with node.network():
            eventually(lambda: complete(url, "noise").status_code == 404)
    assert default.pods("chat").keys() == pods


def test_deleting_it_leaves_nothing(node, before):
    node.kubectl("delete", "-f", EXAMPLE)
    eventually(lambda: everything(node) <= before, timeout=300, interval=1)
