"""`kubectl apply` reads and refuses the same files as the CLI."""

import json

import pytest
import yaml

from tests.cli.samples import CLEAN, REFUSED, SAME
from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render import render
from tokenyard_operator.settings import Settings

pytestmark = pytest.mark.node


def rendered(document):
    resource = InferenceDeployment.parse(document | {"metadata": {"name": "chat"}})
    return render(resource, Settings())


def apply(node, content, tmp_path):
    (tmp_path / "file.yaml").write_bytes(content)
    # Not in `default`, where a resource of the same name might be running.
    dry_run = ("--dry-run=server", "--namespace=kube-public", "--output=json")
    return node.run("kubectl", "apply", *dry_run, "-f", tmp_path / "file.yaml", check=False)


@pytest.mark.parametrize("way", SAME)
def test_a_file_saved_another_way_is_the_same_resource(node, tmp_path, way):
    done = apply(node, SAME[way], tmp_path)
    assert done.returncode == 0, done.stderr
    stored = json.loads(done.stdout)
    stored = stored.get("items", [stored])[-1]
    assert rendered(stored) == rendered(yaml.safe_load(CLEAN))


@pytest.mark.parametrize("message", REFUSED)
def test_what_validate_refuses_is_refused(node, tmp_path, message):
    done = apply(node, REFUSED[message].encode(), tmp_path)
    assert done.returncode == 1
    causes = ("is invalid", "unknown field", "no matches for kind", "error parsing", "error validating")
    assert any(cause in done.stderr for cause in causes), done.stderr
