"""The chart on a real API server."""

import json
import shutil

import pytest
import yaml

from scripts.generate import install_manifest
from tests.support.cluster import ROOT, run
from tests.support.operator import CHART, PRETEND_PODS, Kube, Operator, resource
from tests.support.processes import eventually
from tokenyard_api.resource import KIND
from tokenyard_operator.settings import Settings

pytestmark = pytest.mark.control_plane


def may(cluster, release, *action):
    account = f"--as=system:serviceaccount:{release}:{release}-operator"
    return cluster.run("kubectl", "auth", "can-i", account, *action, check=False).stdout.strip() == "yes"


def test_install_yaml_is_current(cluster_tools, monkeypatch):
    monkeypatch.setenv("PATH", cluster_tools)
    assert (ROOT / "manifests/install.yaml").read_text() == install_manifest(), "run scripts/generate.py"


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("imgaes.light=x", "imgaes"),
        ("proxy.url=http://me:secret@proxy", "url"),
        ("allow.hostPaths=1", "hostPaths"),
        ("images.worker=worker:1", "set images.light"),
    ],
)
def test_a_wrong_value_is_refused(cluster_tools, value, named):
    done = run("helm", "template", CHART, "--set", value, check=False, env={"PATH": cluster_tools})
    assert done.returncode and named in done.stderr


def test_the_operator_cannot_list_secrets_or_change_a_spec(control_plane, operator):
    assert may(control_plane, "tokenyard", "get", "secrets")
    for action in (
        "list secrets",
        "watch secrets",
        "patch inferencedeployments",
        "create pods --subresource=exec",
    ):
        assert not may(control_plane, "tokenyard", *action.split())


def test_the_operators_pod_is_restricted(control_plane, operator):
    label = "pod-security.kubernetes.io/enforce=restricted"
    eventually(lambda: control_plane.get("pods", namespace="tokenyard")["items"])
    assert not control_plane.run("kubectl", "label", "--dry-run=server", "namespace/tokenyard", label).stderr


def test_a_release_for_named_namespaces(control_plane, operator, admin, kube, tmp_path):
    """It serves only those, exits when it may not watch, and leaves nothing that needs it."""
    mine = admin.new_namespace()
    values = {"namespaces": [mine.namespace], "installCrd": False, "podTemplates": PRETEND_PODS}
    with operator.stopped(), Operator(control_plane, tmp_path, "narrow", values) as narrow:
        for namespace in (kube, mine):
            namespace.create(resource())
        mine.wait("chat", "Ready")
        assert not kube.conditions("chat")
        assert "narrow" not in control_plane.kubectl("get", "clusterroles,clusterrolebindings", "-o", "name")

        control_plane.helm("uninstall", "narrow", "-n", "narrow")
        control_plane.restart_api_server()
        assert narrow.process.popen.wait(300) != 0
        eventually(lambda: mine.delete_namespace() is None, interval=0.5)
        eventually(
            lambda: not Kube(admin.http).exists("Namespace", mine.namespace), timeout=300, interval=0.5
        )


def test_the_crd_is_upgraded_with_the_chart_and_survives_it(control_plane, operator, kube):
    kube.create(resource())
    crd = "crd/inferencedeployments.tokenyard.dev"
    with operator.stopped():
        control_plane.helm("uninstall", "tokenyard", "-n", "tokenyard")
        assert kube.exists(KIND, "chat")
        # As an older release would have left it.
        field = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/admits"
        older = json.dumps([{"op": "remove", "path": field}])
        control_plane.kubectl("patch", crd, "--type=json", "--field-manager=older", "-p", older)
        operator.install("--force-conflicts")
    assert control_plane.kubectl("get", crd, "-o", "jsonpath={..status.properties.admits}")


def test_it_works_as_a_subchart_and_takes_the_usual_values_for_its_pod(cluster_tools, tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/tokenyard")
    dependency = {"name": "tokenyard", "version": "*", "condition": "tokenyard.enabled"}
    parent = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [dependency]}
    pod = {"replicas": 3, "podLabels": {"a": "b"}, "podAnnotations": {"c": "d"}, "priorityClassName": "high"}
    pod["affinity"] = {"nodeAffinity": {}}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    values = {"enabled": True, "images": {"light": "light:1"}, "operator": pod}
    (tmp_path / "values.yaml").write_text(json.dumps({"tokenyard": values}))
    text = run("helm", "template", "ml", tmp_path, env={"PATH": cluster_tools}).stdout
    objects = {body["kind"]: body for body in yaml.safe_load_all(text) if body}

    Settings.model_validate_json(objects["ConfigMap"]["data"]["settings.json"])
    spec = objects["Deployment"]["spec"]
    meta, made = spec["template"]["metadata"], spec["template"]["spec"]
    assert (spec["replicas"], meta["labels"]["a"], meta["annotations"]["c"]) == (3, "b", "d")
    assert (made["priorityClassName"], made["affinity"]) == ("high", pod["affinity"])
    assert "PriorityClass" not in objects
