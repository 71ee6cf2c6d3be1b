"""Credentials, confinement and rollouts, in real pods with the mock engine."""

import json
from functools import partial

import httpx
import pytest

from tests.support.operator import pull_secret, secret
from tests.support.operator_node import answer, complete, in_pod, mock, other_registry, steady_client
from tests.support.processes import eventually

pytestmark = pytest.mark.node

MODEL = "org/model"
IMPATIENT = {"name": "engine", "livenessProbe": {"periodSeconds": 2, "failureThreshold": 4}}


def test_confined_pods_pull_with_every_kind_of_secret_and_keys_guard_the_door(node, node_admin, request):
    kube = node_admin.new_namespace(labels={"pod-security.kubernetes.io/enforce": "restricted"})
    request.addfinalizer(kube.delete_namespace)
    # The sidecar's image needs the chart's Secret, and the engine's needs the ServiceAccount's.
    (login,) = json.loads((node.state / "registry-auth.json").read_text())["auths"].values()
    image = other_registry(node)
    kube.create(pull_secret("of-account", {image.partition("/")[0]: login}))
    kube.create(pull_secret("listed", {"registry.example.com": login}))
    kube.patch("ServiceAccount", "default", {"imagePullSecrets": [{"name": "of-account"}]})
    any_user = {"securityContext": {"runAsUser": 1_000_650_000}}
    without_vllm = in_pod(
        volumes=[{"name": "vllm", "$patch": "delete"}],
        containers=[{"name": "engine", "volumeMounts": [{"mountPath": "/opt/vllm", "$patch": "delete"}]}],
        **any_user,
    )
    credentials = {"registries": ["listed"], "apiKeys": {"secret": "keys"}}
    kube.create(
        mock(
            engine={"image": image},
            credentials=credentials,
            frontend=in_pod(**any_user),
            workers=without_vllm,
        )
    )

    kube.wait("chat", "Available", timeout=400)
    assert kube.conditions("chat")["CredentialsReady"]["reason"] == "SecretMissing"
    url = node.url("chat", kube.namespace)

    def status_with_key():
        with node.network():
            return complete(url, MODEL, headers={"Authorization": "Bearer sesame"}).status_code

    assert eventually(status_with_key, tolerate=(httpx.ConnectError,)) == 401
    kube.create(secret("keys", {"alice": "sesame"}))
    kube.wait("chat", "Ready")
    # Any change to a pod makes the kubelet refresh its volumes now, instead of within a minute.
    (frontend,) = kube.pods("chat", "frontend")
    kube.patch("Pod", frontend, {"metadata": {"annotations": {"refresh": "now"}}})
    eventually(lambda: status_with_key() == 200, timeout=300, interval=0.5)


def test_surge_fails_no_request_and_names_replace_when_no_gpu_is_spare(node, on_node, one_gpu):
    on_node.create(mock(workers=one_gpu))
    on_node.wait("chat", "Ready", timeout=400)
    first = on_node.pods("chat").keys()
    with steady_client(node, on_node, "chat", MODEL):
        on_node.edit("chat", engine={"image": node.image.rpartition(":")[0] + ":absent"})
        assert "workers.rollout: Replace" in on_node.wait("chat", "Stalled", "NoGpuFree")["message"]
        on_node.edit("chat", workers={"gpus": 0})
        on_node.wait("chat", "Stalled", "ImageNotFound", timeout=400)
        assert on_node.conditions("chat")["Available"]["status"] == "True"
        assert first < on_node.pods("chat").keys()

        on_node.edit("chat", engine={"image": None})
        on_node.wait("chat", "Ready", timeout=400)
        assert not first & on_node.pods("chat").keys()


def test_replace_needs_no_spare_gpu_and_rolls_back_a_crash(node, on_node, one_gpu):
    on_node.create(mock(workers=one_gpu | {"rollout": "Replace"}))
    on_node.wait("chat", "Ready", timeout=400)
    first = on_node.pods("chat").keys()

    # This one loads for longer than the liveness probe's patience, and must not be killed for it.
    on_node.edit("chat", engine={"args": ["--start-seconds=12"]}, workers=in_pod(containers=[IMPATIENT]))
    on_node.wait("chat", "Ready", timeout=400)
    ((name, pod),) = on_node.pods("chat").items()
    assert name not in first and pod["status"]["containerStatuses"][0]["restartCount"] == 0

    with steady_client(node, on_node, "chat", MODEL):
        on_node.edit("chat", engine={"args": ["--preflight-failure=RuntimeError: seen without a GPU"]})
        message = on_node.wait("chat", "Stalled", "EngineCrashed", timeout=400)["message"]
    assert "preflight failed" in message and "seen without a GPU" in message
    assert on_node.pods("chat").keys() == {name}

    on_node.edit("chat", engine={"args": ["--start-failure=RuntimeError: only with a GPU"]})
    message = on_node.wait("chat", "Stalled", "EngineCrashed", timeout=400)["message"]
    assert "rolled back" in message and "only with a GPU" in message
    on_node.wait("chat", "Available", timeout=400)
    assert answer(node, on_node, "chat", MODEL)
    (restored,) = on_node.pods("chat").values()
    assert restored["spec"]["containers"][0]["command"] == pod["spec"]["containers"][0]["command"]
    assert on_node.conditions("chat")["Stalled"]["status"] == "True"


def test_a_request_that_would_wake_a_broken_model_is_refused_at_once(node, on_node):
    asleep = {"autoscaling": {"min": 0, "max": 1}}
    on_node.create(mock(engine={"args": ["--no-such-flag"]}, workers=asleep))
    on_node.wait("chat", "Stalled", "BadEngineFlag", timeout=400)
    url = node.url("chat", on_node.namespace)
    with node.network():
        health = partial(httpx.get, f"{url}/health", trust_env=False)
        eventually(lambda: "BadEngineFlag" in health().text, 300, 0.5, tolerate=(httpx.ConnectError,))
        refused = complete(url, MODEL)
        assert (health().status_code, refused.status_code) == (503, 503) and "BadEngineFlag" in refused.text


def test_a_worker_whose_host_name_is_not_its_pods_becomes_ready(on_node):
    on_node.create(mock(workers=in_pod(hostname="other")))
    on_node.wait("chat", "Ready", timeout=400)
