"""Decisions on clusters whose nodes die, reject pods, fail to pull and add containers."""

import json
from base64 import b64encode

from tests.support.simulation import LOADING, NO_GPU, Simulation
from tokenyard_operator.decide.observed import Sizing

REPLACE = {"rollout": "Replace"}
SCHEDULED = [{"type": "PodScheduled", "status": "True", "lastTransitionTime": "1970-01-01T00:00:01Z"}]


def stalled(cluster):
    found = cluster.condition("Stalled")
    return found["reason"] if found["status"] == "True" else None


def test_replace_lets_a_failed_pull_be_tried_again_before_it_rolls_back():
    waiting = {"waiting": {"reason": "ErrImagePull", "message": "dial tcp: i/o timeout"}}
    engine = {"name": "engine", "image": "worker", "restartCount": 0, "state": waiting}
    cluster = Simulation(workers=REPLACE)
    cluster.fate["workers"] = {"phase": "Pending", "conditions": SCHEDULED, "containerStatuses": [engine]}
    cluster.now = 200
    assert not stalled(cluster.apply(model="org/other", workers=REPLACE))
    cluster.fate.clear()
    cluster.now = 1000
    assert "rolled back" in cluster.settle().condition("Stalled")["message"]


def test_a_wake_that_failed_stays_in_the_status_until_one_succeeds():
    def scale(replicas):
        cluster.sizes["workers"] = Sizing(replicas, {})
        return stalled(cluster.settle())

    cluster = Simulation(workers={"autoscaling": {"min": 0, "max": 1}})
    assert not scale(0)
    cluster.fate["workers"] = NO_GPU
    assert (scale(1), scale(0)) == ("NoGpuFree", "NoGpuFree")
    cluster.fate.clear()
    assert (scale(1), scale(0), cluster.condition("Ready")["reason"]) == (None, None, "Idle")


def test_a_pod_that_a_dead_node_never_removes_is_ignored_after_its_deadline():
    cluster = Simulation()
    (lost,) = cluster.pods_of("workers").values()
    lost["metadata"]["deletionTimestamp"] = "1970-01-01T00:01:40Z"
    cluster.fate["workers"] = NO_GPU
    cluster.now = 129
    assert not stalled(cluster.settle())
    cluster.now = 131
    assert stalled(cluster.settle()) == "NoGpuFree"


def test_pods_that_the_kubelet_rejects_are_named_and_rolled_back():
    rejected = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no healthy devices"}
    cluster = Simulation(workers=REPLACE)
    cluster.fate["workers"] = rejected | {"conditions": SCHEDULED}
    message = cluster.apply(model="org/other", workers=REPLACE).condition("Stalled")["message"]
    assert all(words in message for words in ("rolled back", "node-7", "no healthy devices"))


def test_a_rejected_pod_that_has_been_replaced_is_no_trouble():
    cluster = Simulation()
    (pod,) = cluster.pods_of("workers").values()
    rejected = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "conditions": SCHEDULED}
    cluster.pods["left"] = pod | {"metadata": pod["metadata"] | {"name": "left"}, "status": rejected}
    cluster.reconcile()
    assert cluster.condition("Ready")["status"] == "True"


def test_a_preflight_is_judged_by_its_engine_and_not_by_a_meshs_container():
    engine = {"name": "engine", "restartCount": 0, "state": {"terminated": {"exitCode": 0}}}
    proxy = {"name": "proxy", "restartCount": 0, "state": {"running": {}}}
    cluster = Simulation(workers=REPLACE)
    cluster.fate["preflight"] = LOADING | {"containerStatuses": [engine, proxy]}
    assert cluster.apply(model="org/other", workers=REPLACE).condition("Ready")["status"] == "True"


def test_the_chart_sizes_the_preflight():
    cluster = Simulation({"preflight": {"resources": {"limits": {"cpu": "1"}}}}, workers=REPLACE)
    cluster.fate["preflight"] = LOADING
    (check,) = cluster.apply(model="org/other", workers=REPLACE).pods_of("preflight").values()
    assert check["spec"]["containers"][0]["resources"] == {"limits": {"cpu": "1"}}


def test_one_malformed_login_spoils_a_pull_secret():
    auths = {"a.example": {"auth": b64encode(b"me:sesame").decode()}, "b.example": {"auth": "c2VzYW1l"}}
    config = b64encode(json.dumps({"auths": auths}).encode()).decode()
    cluster = Simulation()
    cluster.secrets["pull"] = {
        "type": "kubernetes.io/dockerconfigjson",
        "data": {".dockerconfigjson": config},
    }
    assert stalled(cluster.apply(credentials={"registries": ["pull"]})) == "SecretMalformed"
