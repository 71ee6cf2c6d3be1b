"""The examples for other tools, the chart's monitoring objects, and the schema for editors."""

import json

import jsonschema
import pytest
import yaml

from tests.support.cluster import ROOT, run
from tests.support.operator import resource
from tests.support.prometheus import monitoring_objects
from tokenyard_api.resource import KIND

INTEGRATIONS = ROOT / "manifests/integrations"
EXAMPLES = sorted(ROOT.glob("manifests/examples/*.yaml"))


def open_definition(body):
    """The other projects' own CRDs are in no package, so this one takes any `spec`."""
    (group, version), plural = body["apiVersion"].split("/"), body["kind"].lower() + "s"
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "names": {"kind": body["kind"], "plural": plural},
            "scope": "Namespaced",
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.mark.control_plane
def test_every_example_passes_a_server_side_dry_run(control_plane, operator, cluster_tools):
    bodies = [yaml.safe_load(file.read_text()) for file in (*EXAMPLES, *INTEGRATIONS.glob("*.yaml"))]
    bodies += monitoring_objects(cluster_tools)
    bodies.append(yaml.safe_load(control_plane.kubectl("kustomize", INTEGRATIONS / "kustomize/production")))
    assert bodies[-1]["spec"]["workers"]["autoscaling"]["min"] == 2
    foreign = {body["kind"]: body for body in bodies if body["kind"] not in (KIND, "ConfigMap", "Ingress")}
    control_plane.apply(*map(open_definition, foreign.values()))
    control_plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
    flags = ("--dry-run=server", "--validate=strict", "--namespace=tokenyard", "--filename=-")
    assert control_plane.kubectl("apply", *flags, input=yaml.safe_dump_all(bodies)).count("\n") == len(bodies)


@pytest.mark.control_plane
def test_argo_cd_reads_the_health_from_the_status(kube, cluster_tools, tmp_path):
    def health():
        (tmp_path / "chat.yaml").write_text(yaml.safe_dump(kube.get(KIND, "chat")))
        command = ("argocd", "admin", "settings", "resource-overrides", "health", tmp_path / "chat.yaml")
        settings = f"--argocd-cm-path={INTEGRATIONS}/argocd-health.yaml"
        return run(*command, settings, env={"PATH": cluster_tools, "HOME": str(tmp_path)}).stdout

    kube.create(resource(credentials={"huggingFace": {"secret": "absent"}}))
    kube.wait("chat", "Stalled")
    assert "STATUS: Degraded" in health()
    kube.edit("chat", credentials=None)
    kube.wait("chat", "Ready")
    assert "STATUS: Healthy" in health()


@pytest.mark.node
def test_the_alerts_fire_when_they_should(image_tools, cluster_tools):
    done = run(
        "promtool", "test", "rules", ROOT / "tests/operator/alerts.test.yaml", env={"PATH": cluster_tools}
    )
    assert "SUCCESS" in done.stdout


def test_an_editor_accepts_the_examples_and_marks_a_misspelt_field():
    schema = json.loads((ROOT / "manifests/inferencedeployment.schema.json").read_text())
    for file in EXAMPLES:
        jsonschema.validate(yaml.safe_load(file.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError, match="'gpu' was unexpected"):
        jsonschema.validate(resource(workers={"gpu": 1}), schema)
