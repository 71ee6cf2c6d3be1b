"""What a real API server and scheduler make of the operator's objects."""

import pytest

from tests.support.operator import Kube, resource
from tests.support.processes import eventually

pytestmark = pytest.mark.control_plane


def test_any_character_reaches_the_pods_and_the_status(kube):
    text = "\N{SPOUTING WHALE}é\x7f\x85\u2028\ufeff"
    kube.create(resource(servedName=text, engine={"args": [f"--stop={text}."]}))
    kube.wait("chat", "Ready", timeout=60)
    (worker,) = kube.pods("chat").values()
    assert {f"--served-name={text}", f"--stop={text}."} <= set(worker["spec"]["containers"][0]["command"])
    assert kube.get("InferenceDeployment", "chat")["status"]["servedName"] == text


def test_replace_works_under_a_usual_limit_range(kube):
    limits = {
        "type": "Container",
        "min": {"cpu": "50m", "memory": "64Mi"},
        "max": {"cpu": "4", "memory": "8Gi"},
    }
    body = {
        "apiVersion": "v1",
        "kind": "LimitRange",
        "metadata": {"name": "usual"},
        "spec": {"limits": [limits]},
    }
    kube.call("POST", f"/api/v1/namespaces/{kube.namespace}/limitranges", json=body)
    kube.create(resource(workers={"rollout": "Replace"}))
    kube.wait("chat", "Ready")
    kube.edit("chat", engine={"args": ["--seed=1"]})
    kube.wait("chat", "Ready", timeout=60)


def test_pods_spread_over_nodes_that_have_no_zone(kube, request):
    """One node is so much emptier that the scheduler would otherwise choose it every time."""
    cluster, ours = Kube(kube.http), {"example.com/test": kube.namespace}
    for size in (2, 1000):
        name, room = f"{kube.namespace}-{size}", {"cpu": str(size), "memory": f"{2 * size}Gi", "pods": "100"}
        metadata = {"name": name, "labels": ours | {"kubernetes.io/hostname": name}}
        cluster.create({"kind": "Node", "metadata": metadata, "status": {"allocatable": room}})
        request.addfinalizer(lambda name=name: cluster.delete("Node", name))
    placed = {
        "schedulerName": "default-scheduler",
        "nodeSelector": ours,
        "tolerations": [{"operator": "Exists"}],
    }
    kube.create(resource(frontend={"podTemplate": {"spec": placed}}))

    def nodes():
        names = [pod["spec"].get("nodeName") for pod in kube.pods("chat", "frontend").values()]
        return len(names) == 2 and all(names) and set(names)

    assert len(eventually(nodes, interval=0.25)) == 2
