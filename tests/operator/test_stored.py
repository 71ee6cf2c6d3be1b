"""What 0.1.0 stored still means the same. tests/e2e/test_upgrade.py shows that on a cluster."""

import pytest

from tests.support.operator import resource
from tokenyard_operator.decide.migration import read_resource
from tokenyard_operator.decide.revisions import inputs_of
from tokenyard_operator.render.frontend import wait_for_worker

# Specs, each with the inputs that 0.1.0 recorded for them in its ControllerRevisions.
RECORDED = [
    (
        {"frontend": {"limits": {"waitForWorker": "30s"}}},
        {"workers": "063a959c72-2164325f23", "frontend": "063a959c72-5a946d66b0"},
    ),
    (
        {
            "frontend": {"limits": {"waitForWorker": "30s"}},
            "workers": {"gpus": 4, "autoscaling": {"min": 0, "max": 2}},
            "cache": {"claim": "c"},
            "credentials": {"apiKeys": {"secret": "k"}},
        },
        {"workers": "063a959c72-d4069b0dc7", "frontend": "063a959c72-911382f496"},
    ),
    (
        {
            "frontend": {"limits": {"waitForWorker": "2m"}},
            "prefill": {},
            "mediaHosts": ["a.example"],
            "revision": "v2",
            "engine": {"args": ["--seed=1"]},
        },
        {
            "workers": "063a959c72-72838a6315",
            "prefill": "063a959c72-72838a6315",
            "frontend": "063a959c72-df042b2de7",
        },
    ),
]


@pytest.mark.parametrize(("spec", "inputs"), RECORDED)
def test_the_same_spec_has_the_same_inputs_so_that_no_pod_restarts(spec, inputs):
    stored = read_resource(resource(**spec) | {"status": {"observedGeneration": 1}})
    assert {role: inputs_of(stored, role) for role in inputs} == inputs


@pytest.mark.parametrize(
    ("status", "seconds"),
    [
        ({"observedGeneration": 1}, 1830),
        (
            {
                "observedGeneration": 1,
                "admits": "Everyone",
                "inheritedDefaults": ["frontend.limits.waitForWorker"],
            },
            1830,
        ),
        ({"observedGeneration": 0}, 30),
        ({"observedGeneration": 1, "admits": "Everyone"}, 30),
    ],
)
def test_a_wait_of_30s_counts_as_unset_only_where_the_first_release_stored_it(status, seconds):
    spec, _ = RECORDED[1]
    stored = read_resource(resource(**spec) | {"status": status})
    assert wait_for_worker(stored.spec) == seconds
    assert bool(stored.status["inheritedDefaults"]) == (seconds == 1830)
