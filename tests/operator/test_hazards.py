"""Parts of a manifest for plain `vllm serve`, carried over into a `podTemplate`."""

import pytest

from tests.support.operator_node import in_pod
from tests.support.simulation import Simulation


def engine(**fields):
    return {"containers": [{"name": "engine", **fields}]}


def warnings(spec, settings=None, **pool):
    cluster = Simulation(settings, model="pvc://models/llama", workers=in_pod(**spec) | pool)
    return cluster.status.get("warnings", [])


HEALTH = {"httpGet": {"path": "/health", "port": 8000}}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (engine(readinessProbe=HEALTH), "readinessProbe"),
        (engine(startupProbe={"tcpSocket": {"port": 8000}}), "startupProbe"),
        (engine(livenessProbe={"$patch": "delete"}), "livenessProbe"),
        (engine(resources={"limits": {"nvidia.com/gpu": 4}}), "nvidia.com/gpu"),
        (engine(resources={"claims": [{"name": "mine"}]}), "gpuClaim"),
        (engine(command=["vllm", "serve"]), "another command"),
        (engine(args=["--seed=1"]), "engine.args"),
        (engine(lifecycle={"preStop": {"exec": {"command": ["sleep", "5"]}}}), "preStop"),
        (engine(volumeMounts=[{"name": "scratch", "mountPath": "/mnt/model"}]), "/mnt/model"),
        ({"volumes": [{"name": "model", "emptyDir": {}}]}, "volume model"),
        ({"terminationGracePeriodSeconds": 30}, "drainTimeout"),
    ],
)
def test_what_breaks_the_operators_parts_is_pointed_out(spec, words):
    (warning,) = warnings(spec)
    assert warning.startswith("workers.podTemplate ") and words in warning


def test_what_only_tunes_or_adds_is_not():
    tuned = engine(
        livenessProbe={"periodSeconds": 60},
        resources={"limits": {"memory": "1Gi", "nvidia.com/gpu": "1"}},
        volumeMounts=[{"name": "mine", "mountPath": "/mine"}],
    )
    volumes = [{"name": name, "emptyDir": {}} for name in ("mine", "shm", "cache")]
    assert not warnings(tuned | {"volumes": volumes, "terminationGracePeriodSeconds": 999})


def test_a_user_is_not_blamed_for_the_charts_template():
    of_chart = {"podTemplates": {"workers": {"spec": {"terminationGracePeriodSeconds": 30}}}}
    assert not warnings({"nodeSelector": {"a": "b"}}, of_chart)


def test_a_list_of_claims_that_drops_the_gpus_is_pointed_out():
    (warning,) = warnings(engine(resources={"claims": [{"name": "nic"}]}), gpuClaim="h100")
    assert "gets no GPU" in warning


def test_a_container_under_another_name_is_refused_with_the_right_names():
    stalled = Simulation(workers=in_pod(containers=[{"name": "vllm"}])).condition("Stalled")
    assert stalled["reason"] == "PodTemplateRefused" and "sidecar and engine" in stalled["message"]
