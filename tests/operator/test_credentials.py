"""Secrets, against a real API server."""

import json

import pytest

from tests.support.operator import Kube, pull_secret, resource, secret
from tests.support.processes import eventually
from tokenyard_api.resource import KIND

pytestmark = pytest.mark.control_plane

PASSWORD = "do-not-repeat-this"
LOGIN = {"username": "me", "password": PASSWORD}


def pull_secrets(kube, role):
    (names,) = {
        tuple(s["name"] for s in p["spec"].get("imagePullSecrets", []))
        for p in kube.pods("chat", role).values()
    }
    return names


def test_a_bad_secret_is_named_harms_nobody_else_and_heals(kube, operator):
    kube.create(secret("broken", {".dockerconfigjson": f'{{"auths": {PASSWORD}'}))
    kube.create(pull_secret("spaced", {f"my registry {PASSWORD}": LOGIN}))
    faults = {"absent": "SecretMissing", "broken": "SecretMalformed", "spaced": "SecretMalformed"}
    for name in faults:
        kube.create(resource(name, credentials={"registries": [name]}))
    kube.create(resource())
    kube.wait("chat", "Ready")
    for name, reason in faults.items():
        assert f"/{name}," in kube.wait(name, "CredentialsReady", reason, "False")["message"]

    for name in faults:
        if kube.exists("Secret", name):
            kube.delete("Secret", name)
        kube.create(pull_secret(name, {"registry.example.com": LOGIN}))
    for name in faults:
        kube.wait(name, "Ready")
    seen = [kube.list(kind) for kind in (KIND, "Pod", "Event", "ControllerRevision")]
    assert PASSWORD not in json.dumps(seen) + operator.process.output()


def test_losing_a_secret_is_reported_and_stops_no_pod(kube):
    kube.create(secret("hf", {"token": PASSWORD}))
    kube.create(resource(credentials={"huggingFace": {"secret": "hf"}}))
    kube.wait("chat", "Ready")
    pods = kube.pods("chat").keys()
    kube.delete("Secret", "hf")
    kube.wait("chat", "Stalled", "SecretMissing")
    assert kube.conditions("chat")["Available"]["status"] == "True"
    assert kube.pods("chat").keys() == pods


def test_a_missing_key_secret_closes_an_open_door_but_leaves_a_guarded_one(kube):
    def mounted():
        volumes = kube.get("Deployment", "chat-frontend")["spec"]["template"]["spec"]["volumes"]
        return [volume["secret"]["secretName"] for volume in volumes if volume["name"] == "api-keys"]

    kube.create(resource())
    kube.wait("chat", "Ready")
    kube.edit("chat", credentials={"apiKeys": {"secret": "keys"}})
    kube.wait("chat", "Stalled", "SecretMissing")
    assert mounted() == ["keys"]
    kube.create(secret("keys", {"alice": PASSWORD}))
    kube.wait("chat", "Ready")
    kube.edit("chat", credentials={"apiKeys": {"secret": "kyes"}})
    kube.wait("chat", "Stalled", "SecretMissing")
    assert mounted() == ["keys"]


def test_the_charts_secret_is_copied_and_rotated_only_where_selected(admin, kube, request):
    home, sharing = Kube(admin.http, "tokenyard"), admin.new_namespace("sharing")
    request.addfinalizer(sharing.delete_namespace)
    home.create(pull_secret("everyone", {"registry.example.com": LOGIN}))
    request.addfinalizer(lambda: home.delete("Secret", "everyone"))
    sharing.create(pull_secret("listed", {"other.example.com": LOGIN}))
    sharing.create(
        {"kind": "ServiceAccount", "metadata": {"name": "cloud"}, "imagePullSecrets": [{"name": "its"}]}
    )
    template = {
        "spec": {"serviceAccountName": "cloud", "imagePullSecrets": [{"name": "listed"}, {"name": "more"}]}
    }
    sharing.create(resource(credentials={"registries": ["listed"]}, workers={"podTemplate": template}))
    kube.create(resource())
    sharing.wait("chat", "Ready")
    kube.wait("chat", "Ready")
    assert pull_secrets(sharing, "workers") == ("chat-shared-pull", "its", "listed", "more")
    assert pull_secrets(sharing, "frontend") == ("chat-shared-pull", "listed")
    assert pull_secrets(kube, "workers") == () and not kube.exists("Secret", "chat-shared-pull")

    pods = sharing.pods("chat").keys()
    rotation = pull_secret("everyone", {"registry.example.com": LOGIN | {"password": "new"}})
    rotated = home.patch("Secret", "everyone", rotation)["data"]
    eventually(lambda: sharing.get("Secret", "chat-shared-pull")["data"] == rotated, interval=0.25)
    assert sharing.pods("chat").keys() == pods
