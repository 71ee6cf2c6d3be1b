"""Access and pins, against a real API server."""

import pytest

from tests.support.operator import resource, secret
from tests.support.processes import eventually
from tokenyard_api.resource import KIND

pytestmark = pytest.mark.control_plane

LOADING = {"podTemplate": {"metadata": {"annotations": {"pretend": "loading"}}}}


def api_rule(kube):
    return kube.get("NetworkPolicy", "chat-frontend")["spec"]["ingress"][0]


def test_keys_are_not_held_up_with_a_new_name_and_a_public_service_is(kube):
    def keyed():
        pods = kube.pods("chat", "frontend").values()
        return {"--api-keys" in str(pod["spec"]["containers"][0]["command"]) for pod in pods}

    kube.create(secret("keys", {"alice": "sesame"}))
    kube.create(resource())
    kube.wait("chat", "Ready")
    public = {"service": {"type": "LoadBalancer"}}
    kube.edit(
        "chat",
        servedName="new",
        credentials={"apiKeys": {"secret": "keys"}},
        frontend=public,
        workers=LOADING,
    )
    kube.wait("chat", "WorkersReady", "Loading", "False")
    assert kube.get("Service", "chat")["spec"]["type"] == "ClusterIP"
    eventually(lambda: keyed() == {True}, interval=0.25)
    kube.wait("chat", "CredentialsReady")
    assert api_rule(kube)["from"] == [{"podSelector": {}}]

    kube.edit("chat", workers={"podTemplate": None})
    kube.wait("chat", "Ready")
    assert kube.get("Service", "chat")["spec"]["type"] == "LoadBalancer" and "from" not in api_rule(kube)
    (renamed,) = (event for event in kube.events("chat") if event["reason"] == "NameChanged")
    assert "org/model" in renamed["message"]


def test_a_policy_that_is_refused_leaves_no_api_open(kube):
    kube.create(resource(frontend={"allowFrom": [{"ipBlock": {"cidr": "192.0.2.300/24"}}]}))
    assert "cidr" in kube.wait("chat", "Stalled", "ObjectRefused")["message"]
    assert not kube.list("Deployment") and not kube.list("Service")
    kube.edit("chat", frontend={"allowFrom": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]})
    kube.wait("chat", "Ready")
    assert api_rule(kube)["from"] == [{"ipBlock": {"cidr": "192.0.2.0/24"}}]


def test_applying_the_first_file_again_brings_back_its_commit(kube):
    def commit():
        kube.wait("chat", "Ready")
        eventually(lambda: len(kube.list("Pod")) == 3, interval=0.25)
        return kube.get(KIND, "chat")["status"]["commit"]

    kube.create(resource())
    first = commit()
    kube.edit("chat", model="org/other")
    assert commit() != first
    kube.edit("chat", model="org/model")
    assert commit() == first
    assert sum(event["reason"] == "CommitPinned" for event in kube.events("chat")) == 3


def test_a_changed_key_makes_the_kubelet_refresh_the_frontends_volumes_now(kube):
    def annotations():
        return [pod["metadata"]["annotations"] for pod in kube.pods("chat", "frontend").values()]

    kube.create(secret("keys", {"alice": "sesame", "bob": "leaked"}))
    kube.create(resource(credentials={"apiKeys": {"secret": "keys"}}))
    kube.wait("chat", "Ready")
    before = annotations()
    kube.patch("Secret", "keys", {"data": {"bob": None}})
    eventually(lambda: all(notes not in before for notes in annotations()), interval=0.25)
