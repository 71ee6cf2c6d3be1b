"""The loop against a real API server, with pods that only seem to run."""

import json

import pytest

from tests.support.operator import resource
from tests.support.processes import eventually, free_port
from tokenyard_api.resource import KIND
from tokenyard_operator.cluster.store import OWNED_KINDS
from tokenyard_operator.render.names import OWNER

pytestmark = pytest.mark.control_plane

VERDICT = "tokenyard.dev/verdict"


def pretend(behaviour):
    return {"podTemplate": {"metadata": {"annotations": {"pretend": behaviour}}}}


def owned(kube):
    return [
        (kind, o["metadata"]["name"])
        for kind in (*OWNED_KINDS, "Secret")
        for o in kube.list(kind, labelSelector=OWNER)
    ]


def engine_of(kube):
    return kube.get("Deployment", "chat-workers")["spec"]["template"]["spec"]["containers"][0]


@pytest.fixture
def kubectl(control_plane, kube):
    return lambda *arguments, **options: control_plane.kubectl("-n", kube.namespace, *arguments, **options)


@pytest.fixture
def chat(kube):
    """The names of the workers of a ready five-line resource."""
    kube.create(resource())
    kube.wait("chat", "Ready")
    return kube.pods("chat").keys()


def test_five_lines_become_a_ready_deployment(kube, kubectl, chat):
    body = kube.get(KIND, "chat")
    assert {kind: c["status"] for kind, c in kube.conditions("chat").items()} == {
        **dict.fromkeys(("Ready", "Available", "CredentialsReady", "WorkersReady"), "True"),
        **dict.fromkeys(("FrontendReady", "CapabilitiesMet", "UpToDate"), "True"),
        **dict.fromkeys(("Reconciling", "Stalled"), "False"),
    }
    assert body["status"]["capabilities"]["tasks"] == ["generate"]
    assert body["metadata"]["generation"] == body["status"]["observedGeneration"] == 1
    assert not body["metadata"].keys() & {"finalizers", "annotations"}
    row = kubectl("get", "infer").splitlines()[1].split()
    assert row[:6] == [
        "chat",
        "org/model",
        "1/1",
        "True",
        "Serving",
        f"http://chat.{kube.namespace}.svc:8000/v1",
    ]
    assert "Serving" in [event["reason"] for event in kube.events("chat")]


def test_status_shows_the_phase_and_converges_with_no_edit(kube):
    kube.create(resource(workers=pretend("loading")))
    assert "loading weights" in kube.wait("chat", "Reconciling", "Loading")["message"]
    assert kube.conditions("chat")["Available"]["status"] == "False"
    (pod,) = kube.pods("chat")
    kube.patch("Pod", pod, {"metadata": {"annotations": {"pretend": None}}})
    kube.patch("Pod", f"{pod}/status", {"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
    kube.wait("chat", "Ready")


def test_the_first_commit_is_pinned_for_later_pods(kube, chat):
    (first,) = chat
    kube.edit("chat", engine={"args": ["--seed=1"]})
    kube.wait("chat", "Ready")
    (later,) = kube.pods("chat").values()
    (source,) = [
        v["valueFrom"]["configMapKeyRef"] for v in later["spec"]["containers"][0]["env"] if "valueFrom" in v
    ]
    assert later["metadata"]["name"] != first
    assert kube.get("ConfigMap", source["name"])["data"][source["key"]] == f"of-{first}"
    assert kube.get(KIND, "chat")["status"]["commit"] == f"of-{first}"

    kube.edit("chat", revision="v2")
    kube.wait("chat", "Ready")
    assert kube.get(KIND, "chat")["status"]["commit"] == f"of-{next(iter(kube.pods('chat')))}"


def test_a_bad_edit_leaves_the_old_workers_and_their_frontends(kube, chat):
    frontends = kube.pods("chat", "frontend").keys()
    kube.edit("chat", task="embed", workers=pretend("crash"))
    assert "pretended" in kube.wait("chat", "Stalled", "EngineCrashed")["message"]
    now = kube.conditions("chat")
    assert (now["Available"]["status"], now["Ready"]["status"]) == ("True", "False")
    assert kube.pods("chat", "frontend").keys() == frontends

    kube.edit("chat", task=None, workers={"podTemplate": None})
    kube.wait("chat", "Ready")
    assert kube.pods("chat").keys() == chat


def test_an_old_worker_waits_until_the_frontends_can_know_the_new_one(kube, chat):
    kube.edit("chat", workers=pretend("unknown"))
    eventually(lambda: kube.get("Deployment", "chat-workers")["status"].get("readyReplicas") == 2)
    assert kube.get("Deployment", "chat-workers")["spec"]["minReadySeconds"] > 30
    kube.wait("chat", "Reconciling")


def test_replace_rolls_back_and_retries_on_request(kube, chat):
    def rollouts():
        return int(
            kube.get("Deployment", "chat-workers")["metadata"]["annotations"][
                "deployment.kubernetes.io/revision"
            ]
        )

    kube.edit("chat", workers={"rollout": "Replace"} | pretend("crash"))
    assert "rolled back" in kube.wait("chat", "Stalled", "EngineCrashed")["message"]
    kube.wait("chat", "Available")
    assert rollouts() == 3
    assert not kube.pods("chat", "preflight")

    kube.patch(KIND, "chat", {"metadata": {"annotations": {"tokenyard.dev/refresh": "again"}}})
    eventually(lambda: rollouts() == 5)
    kube.edit("chat", workers={"podTemplate": None, "args": ["--seed=1"]})
    kube.wait("chat", "Ready")
    assert "--seed=1" in engine_of(kube)["command"]
    eventually(
        lambda: (
            sum(r["metadata"]["annotations"][VERDICT] != "Retired" for r in kube.list("ControllerRevision"))
            == 2
        )
    )


def test_replace_keeps_the_frontends_on_the_old_api_through_a_rollback(kube, chat):
    frontends = kube.pods("chat", "frontend").keys()
    kube.edit("chat", task="embed", workers={"rollout": "Replace"} | pretend("crash"))
    assert "rolled back" in kube.wait("chat", "Stalled", "EngineCrashed")["message"]
    kube.wait("chat", "Available")
    assert kube.pods("chat", "frontend").keys() == frontends


def test_a_pod_that_is_evicted_while_it_loads_is_named_and_rolled_back(kube, chat):
    kube.edit("chat", workers={"rollout": "Replace"} | pretend("loading"))
    kube.wait("chat", "Reconciling", "Loading")
    (pod,) = kube.pods("chat")
    evicted = {"phase": "Failed", "reason": "Evicted", "message": 'Usage of EmptyDir volume "cache" exceeds'}
    kube.patch("Pod", f"{pod}/status", {"status": evicted})
    kube.wait("chat", "Available")
    message = kube.wait("chat", "Stalled", "Evicted")["message"]
    assert "rolled back" in message and "EmptyDir" in message


def test_previous_pods_that_do_not_come_back_are_named(kube, chat):
    kube.edit("chat", workers={"rollout": "Replace"} | pretend("crash"))
    kube.wait("chat", "Stalled", "EngineCrashed")
    kube.wait("chat", "Available")
    ((name, pod),) = kube.pods("chat").items()
    waiting = {"waiting": {"reason": "ErrImagePull", "message": "manifest unknown"}}
    status = {
        "conditions": [{"type": "Ready", "status": "False"}],
        "containerStatuses": [pod["status"]["containerStatuses"][0] | {"ready": False, "state": waiting}],
    }
    kube.patch("Pod", f"{name}/status", {"status": status})
    assert "previous pods fail too" in kube.wait("chat", "Stalled", "ImageNotFound")["message"]


def test_a_refused_template_after_a_revert_leaves_the_reverted_spec_running(kube, chat):
    kube.edit("chat", workers=pretend("loading"))
    kube.wait("chat", "Reconciling", "Loading")
    (abandoned,) = kube.pods("chat").keys() - chat
    kube.patch("Pod", abandoned, {"metadata": {"finalizers": ["example.com/slow"]}})
    kube.edit("chat", workers={"podTemplate": None})
    kube.wait("chat", "Ready")
    kube.edit("chat", workers={"podTemplate": {"spec": {"hostNetwork": True}}})
    kube.wait("chat", "Stalled", "PodTemplateRefused")
    template = kube.get("Deployment", "chat-workers")["spec"]["template"]
    kube.patch("Pod", abandoned, {"metadata": {"finalizers": None}})
    assert "pretend" not in template["metadata"]["annotations"]


def test_a_malformed_amount_in_a_template_is_explained(kube):
    sidecar = {"name": "sidecar", "resources": {"limits": {"memory": "16GB"}}}
    kube.create(resource(workers={"podTemplate": {"spec": {"containers": [sidecar]}}}))
    message = kube.wait("chat", "Stalled", "ObjectRefused")["message"]
    assert "chat-workers" in message and "amounts" in message


def test_an_admission_webhook_that_is_down_is_named_and_outlasted(kube, kubectl):
    hook = {
        "name": "down.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{free_port()}"},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": kube.namespace}},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["services"]}
        ],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    document = json.dumps(kind | {"metadata": {"name": kube.namespace}, "webhooks": [hook]})
    kubectl("create", "-f", "-", input=document)
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "a"},
        "spec": {"ports": [{"port": 1}]},
    }
    eventually(lambda: kube.http.post(kube.path("Service"), params={"dryRun": "All"}, json=service).is_error)
    kube.create(resource())
    assert "down.example.com" in kube.wait("chat", "Stalled", "ObjectRefused")["message"]
    kubectl("delete", "-f", "-", input=document)
    kube.wait("chat", "Ready")


def test_a_capability_that_the_engine_lacks_is_named(kube):
    kube.create(resource(task="rerank"))
    message = kube.wait("chat", "CapabilitiesMet", "CapabilityMissing", "False")["message"]
    assert "task is rerank" in message
    assert kube.conditions("chat")["Stalled"]["status"] == "True"


def test_manual_edits_are_undone(kube, kubectl, chat):
    before, service = engine_of(kube), kube.get("Service", "chat")["spec"]
    added = {
        "name": "engine",
        "image": "other",
        "env": [{"name": "ADDED", "value": "1"}],
        "livenessProbe": None,
    }
    changes = {"spec": {"replicas": 3, "paused": True, "template": {"spec": {"containers": [added]}}}}
    kubectl("patch", "deployment/chat-workers", "-p", json.dumps(changes))
    kubectl("patch", "service/chat", "-p", json.dumps({"spec": {"ports": [{"name": "extra", "port": 1}]}}))
    kubectl("label", "networkpolicy/chat-workers", f"{OWNER}-")
    kube.delete("Service", "chat-workers")

    eventually(lambda: engine_of(kube) == before and kube.get("Service", "chat")["spec"] == service)
    eventually(lambda: {("Service", "chat-workers"), ("NetworkPolicy", "chat-workers")} <= set(owned(kube)))
    spec = kube.get("Deployment", "chat-workers")["spec"]
    assert (spec["replicas"], spec.get("paused")) == (1, None)


def test_paused_changes_nothing_and_still_reports(kube, chat):
    kube.edit("chat", paused=True)
    kube.wait("chat", "Ready", "Paused")
    kube.edit("chat", engine={"image": "other"})
    kube.patch("Deployment", "chat-workers", {"spec": {"replicas": 2}})
    eventually(lambda: kube.get(KIND, "chat")["status"]["readyWorkers"] == "2/1")
    kube.wait("chat", "Ready", "Paused", "False")
    assert engine_of(kube)["image"] != "other"

    kube.edit("chat", paused=False)
    kube.wait("chat", "Ready", "Serving")
    assert (engine_of(kube)["image"], len(kube.pods("chat"))) == ("other", 1)


def test_rollout_restart_works(kube, kubectl, chat):
    kubectl("rollout", "restart", "deployment/chat-workers")
    restarted = eventually(lambda: kube.pods("chat").keys() - chat)
    kube.edit("chat", workers={"replicas": 2})
    kube.wait("chat", "Ready")
    assert restarted < kube.pods("chat").keys() and not chat & kube.pods("chat").keys()


def test_scaling_works_on_five_lines_and_survives_later_passes(kube, kubectl, chat):
    kubectl("scale", "infer/chat", "--replicas=2")
    kube.wait("chat", "Ready")
    scale = kube.get(KIND, "chat/scale")["status"]
    assert len(kube.list("Pod", labelSelector=scale["selector"])) == scale["replicas"] == 2

    # With no metrics, an autoscaler still enforces its minimum.
    kubectl("autoscale", "infer/chat", "--min=4", "--max=5")
    eventually(lambda: kube.get(KIND, "chat")["status"]["readyWorkers"] == "4/4")
    kubectl("apply", "-f", "-", input=json.dumps(resource(disruptionBudget=False)))
    kube.wait("chat", "Ready")
    assert len(kube.pods("chat")) == 4 and chat < kube.pods("chat").keys()


def test_unwanted_objects_are_found_without_annotations(kube, kubectl, chat):
    kubectl("replace", "-f", "-", input=json.dumps(resource(networkPolicy=False, disruptionBudget=False)))
    kube.wait("chat", "Ready")
    assert not {kind for kind, _ in owned(kube)} & {"NetworkPolicy", "PodDisruptionBudget"}
    assert kube.pods("chat").keys() == chat


@pytest.mark.parametrize(
    "foreign",
    [
        {
            "kind": "Service",
            "metadata": {"name": "chat", "labels": {OWNER: "chat"}},
            "spec": {"ports": [{"port": 1}]},
        },
        {"kind": "Secret", "metadata": {"name": "chat-link"}},
    ],
    ids=lambda body: body["kind"],
)
def test_a_namesake_is_never_taken_over(kube, foreign):
    before = kube.create(foreign)
    kind, name = foreign["kind"], foreign["metadata"]["name"]
    kube.create(resource())
    assert f"{kind} {name}" in kube.wait("chat", "Stalled", "NameTaken")["message"]
    assert kube.get(kind, name) == before
    kube.delete(kind, name)
    kube.wait("chat", "Ready")


def test_a_refused_template_changes_no_pod(kube, chat):
    for spec, reason, words in [
        ({"hostNetwork": True}, "PodTemplateRefused", "allow.hostNamespaces"),
        ({"nodeSelecter": {"a": "b"}}, "ObjectRefused", "nodeSelecter"),
        ({"dnsPolicy": "Sometimes"}, "ObjectRefused", "dnsPolicy"),
    ]:
        template = {"op": "add", "path": "/spec/workers/podTemplate", "value": {"spec": spec}}
        kube.patch(KIND, "chat", [template], form="json")
        assert words in kube.wait("chat", "Stalled", reason)["message"]
        assert kube.pods("chat").keys() == chat
    kube.edit("chat", workers={"podTemplate": None})
    kube.wait("chat", "Ready")


def test_the_longest_name_gives_valid_objects(kube):
    kube.create(resource("a" * 50, model="org/Name-3.2", workers={"rollout": "Replace"}))
    kube.wait("a" * 50, "Ready")
    kube.edit("a" * 50, servedName="Name 3.2 $(HOME)")
    kube.wait("a" * 50, "Ready")


def test_a_pool_that_leaves_the_spec_is_deleted_and_its_absence_shows_until_then(kube):
    kube.create(resource(prefill=pretend("loading")))
    assert "prefill" in kube.wait("chat", "Available", "ServingAlone")["message"]
    kube.edit("chat", prefill=None)
    kube.wait("chat", "Ready")
    eventually(lambda: not [name for _, name in owned(kube) if "prefill" in name])


def test_a_users_service_that_has_copied_our_labels_is_left_alone(kube, kubectl, chat):
    kubectl("expose", "deployment/chat-frontend", "--port=8000", "--type=NodePort")
    before = kube.get("Service", "chat-frontend")
    kube.edit("chat", workers={"replicas": 2})
    kube.wait("chat", "Ready")
    assert before["metadata"]["labels"][OWNER] == "chat" and kube.get("Service", "chat-frontend") == before
