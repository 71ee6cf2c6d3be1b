"""What a new release or new chart values do to running deployments, as pure decisions."""

import pytest

from tests.support.simulation import LOADING, READY, Simulation, crashed

OLD, NEW = ({"light": f"light:{tag}", "worker": f"worker:{tag}"} for tag in (1, 2))


def running(cluster):
    """The tags of the ready pods of workers and of frontends."""
    return [
        {
            pod["spec"]["containers"][0]["image"][-1]
            for pod in cluster.pods_of(role).values()
            if pod["status"] == READY
        }
        for role in ("workers", "frontend")
    ]


def up_to_date(cluster):
    found = cluster.condition("UpToDate")
    return found["status"], found["reason"]


@pytest.mark.parametrize(
    ("values", "reason", "words"),
    [
        ({"images": NEW}, "OldImages", "light:1, worker:1"),
        ({"images": OLD | {"worker": "worker:2"}}, "OldImages", "images: worker:1."),
        ({"hubMirror": "http://mirror"}, "OldDefaults", "pods of workers have"),
    ],
)
def test_an_upgrade_restarts_nothing_and_shows_until_a_refresh(values, reason, words):
    cluster = Simulation({"images": OLD})
    pods = set(cluster.pods)
    assert up_to_date(cluster) == ("True", "Current")
    assert up_to_date(cluster.upgrade(**values)) == ("False", reason) and set(cluster.pods) == pods
    assert (
        words in cluster.condition("UpToDate")["message"] and cluster.condition("Ready")["status"] == "True"
    )
    assert up_to_date(cluster.refresh()) == ("True", "Current")
    assert cluster.status["observedRefresh"] == cluster.annotations["tokenyard.dev/refresh"]


def test_values_that_change_no_pod_leave_it_up_to_date():
    assert up_to_date(Simulation().upgrade(patience="1h")) == ("True", "Current")


@pytest.mark.parametrize("edit", [{"engine": {"args": ["--seed=1"]}}, {"frontend": {"limits": {"queue": 9}}}])
def test_an_edit_of_one_role_brings_all_to_the_new_release_and_the_workers_first(edit):
    cluster = Simulation({"images": OLD}).upgrade(images=NEW)
    cluster.fate["workers"] = LOADING
    assert running(cluster.apply(**edit)) == [{"1"}, {"1"}]
    assert up_to_date(cluster) == ("False", "RollingOut")
    for pod in cluster.pods.values():
        pod["status"] = READY
    assert running(cluster.settle()) == [{"2"}, {"2"}] and up_to_date(cluster) == ("True", "Current")


def test_reverting_an_edit_that_failed_on_the_new_release_keeps_the_old_pods():
    cluster = Simulation({"images": OLD}).upgrade(images=NEW)
    pods = set(cluster.pods)
    cluster.fate["workers"] = crashed("BadEngineFlag: no such flag")
    assert set(cluster.apply(engine={"args": ["--bad"]}).apply().pods) == pods
    assert cluster.condition("Ready")["status"] == "True"


@pytest.mark.parametrize(
    "edit", [{"workers": {"replicas": 2}}, {"frontend": {"podTemplate": {"spec": {"hostPID": True}}}}]
)
def test_neither_scaling_nor_a_refused_edit_moves_it_to_the_new_release(edit):
    assert running(Simulation({"images": OLD}).upgrade(images=NEW).apply(**edit)) == [{"1"}, {"1"}]


def test_a_role_that_has_never_worked_takes_up_a_release_without_restarting_the_others():
    cluster = Simulation({"images": OLD}, prefill={"replicas": 0})
    pods = set(cluster.pods)
    assert set(cluster.upgrade(images=NEW).pods) == pods


def test_an_upgrade_does_not_try_again_what_was_rolled_back():
    replacing = {"rollout": "Replace"}
    cluster = Simulation({"images": OLD}, workers=replacing)
    cluster.fate["workers"] = crashed("BadEngineFlag: no such flag")
    cluster.apply(model="org/other", workers=replacing)
    pods = set(cluster.pods)
    assert set(cluster.upgrade(images=NEW).pods) == pods


@pytest.mark.parametrize("rollout", ["Surge", "Replace"])
def test_a_deployment_without_workers_can_be_refreshed(rollout):
    cluster = Simulation({"images": OLD}, workers={"rollout": rollout})
    cluster.apply(workers={"rollout": rollout, "replicas": 0}).upgrade(images=NEW).refresh()
    assert running(cluster) == [set(), {"2"}] and up_to_date(cluster) == ("True", "Current")
