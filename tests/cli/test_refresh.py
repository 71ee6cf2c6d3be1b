"""`refresh`, against the operator on a real API server."""

import os

import pytest

from tests.support.operator import resource
from tests.support.processes import eventually
from tokenyard_api.resource import KIND

pytestmark = pytest.mark.control_plane


@pytest.fixture
def refresh(cli, control_plane, cluster_tools, kube):
    flags = ("--namespace", kube.namespace, "--kubeconfig", control_plane.kubeconfig)
    return lambda *arguments: cli(
        "refresh", *arguments, *flags, env={"PATH": cluster_tools, "HOME": os.getcwd()}
    )


def test_it_takes_up_those_that_are_outdated_and_stops_at_the_first_that_stalls(kube, refresh):
    def refreshed():
        return [body["metadata"]["name"] for body in kube.list(KIND) if "observedRefresh" in body["status"]]

    names = ["a-current", "b-old", "c-paused", "d-stalls", "e-waits"]
    for name in names:
        kube.create(resource(name))
    for name in names:
        kube.wait(name, "Ready")
    kube.edit("c-paused", paused=True)
    kube.edit("d-stalls", credentials={"huggingFace": {"secret": "absent"}})
    for name in names[1:]:
        kube.patch(KIND, name, {"metadata": {"labels": {"cost-center": "search"}}})
        kube.wait(name, "UpToDate", status="False")

    result = refresh("--all")
    assert result.exit_code == 1 and refreshed() == ["b-old", "d-stalls"]
    for words in (
        "c-paused is paused",
        "d-stalls has stalled. SecretMissing",
        f"Not refreshed: {kube.namespace}/e-waits",
    ):
        assert words in result.stderr
    assert kube.conditions("b-old")["UpToDate"]["status"] == "True"

    assert "is paused" in refresh("e-waits", "c-paused").stderr and "e-waits" not in refreshed()
    assert "not found" in refresh("e-waits", "absent").stderr and "e-waits" not in refreshed()
    assert refresh("e-waits").exit_code == 0
    eventually(
        lambda: all("cost-center" in pod["metadata"]["labels"] for pod in kube.pods("e-waits").values())
    )


def test_it_says_when_no_operator_answers(kube, refresh, operator):
    with operator.stopped():
        kube.create(resource())
        result = refresh("chat", "--timeout=1s")
    assert result.exit_code == 1 and "Is it running?" in result.stderr
