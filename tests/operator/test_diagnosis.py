"""Troubles that one node cannot bring about, and the upkeep of the store and the watches."""

import pytest

from tokenyard_operator.cluster.store import Key, Store
from tokenyard_operator.decide.diagnosis import diagnose
from tokenyard_operator.decide.observed import Observed, Pod, Polled
from tokenyard_operator.render.names import OWNER


def at(minute):
    return f"2026-01-01T00:{minute:02}:00Z"


def diagnosed(container, warnings=(), unready_since=0):
    status = {
        "conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": at(unready_since)}],
        "containerStatuses": [
            {"name": "engine", "image": "r.example/denied:1", "restartCount": 0} | container
        ],
    }
    pod = Pod({"metadata": {"name": "p", "uid": "u", "labels": {}}, "status": status})
    return diagnose(pod, Observed(0, Polled({}, {}, {}, {"p": list(warnings)})))


def test_a_claim_that_is_attached_to_another_node_is_named():
    warning = (
        "FailedAttachVolume",
        'Multi-Attach error for volume "pvc-1" Volume is already used by pod(s) q',
    )
    trouble = diagnosed({"state": {"waiting": {"reason": "PodInitializing"}}}, [warning])
    assert trouble.reason == "VolumeUnavailable" and "pvc-1" in trouble.message


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ("r.example/denied:1: not found", "ImageNotFound"),
        ("unexpected status: 401 Unauthorized", "RegistryRefused"),
        ("dial tcp: i/o timeout", "ImagePullFailed"),
    ],
)
def test_a_pull_in_back_off_is_explained_by_its_event(answer, reason):
    waiting = {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "r.example/denied:1"'}
    warning = ("Failed", f'Failed to pull image "r.example/denied:1": {answer}')
    assert diagnosed({"state": {"waiting": waiting}}, [warning]).reason == reason


def test_a_crash_stalls_only_a_pod_that_had_not_worked_and_hides_secrets():
    message = f"OSError: https://me:sesame@hub/x?X-Amz-Signature=sesame with hf_{'sesame' * 5}"
    death = {"exitCode": 1, "message": message, "startedAt": at(1)}
    again = {
        "state": {"running": {"startedAt": at(5)}},
        "lastState": {"terminated": death},
        "restartCount": 1,
    }
    assert diagnosed(again).stalls and "sesame" not in diagnosed(again).message
    assert not diagnosed(again, unready_since=5).stalls
    assert diagnosed(again, unready_since=30) is None


async def test_the_store_forgets_what_went_while_a_watch_was_broken():
    class EmptyCluster:
        async def pages(self, *_, **__):
            yield {"items": []}

    woken = []
    store, meta = Store(woken.append), {"name": "p", "namespace": "n", "uid": "u", "labels": {OWNER: "chat"}}
    store.put("Pod", {"metadata": meta | {"resourceVersion": "10"}, "status": {"phase": "Running"}})
    store.put("Pod", {"metadata": meta | {"resourceVersion": "9"}, "status": {"phase": "Pending"}})
    await store.synchronize(EmptyCluster(), [], fill=False)
    assert (woken, store.group(Key("n", "chat"))) == ([Key("n", "chat")] * 2, {})
