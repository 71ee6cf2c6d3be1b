"""Real pods fail in each way, and the status says which."""

import pytest

from tests.support.operator_causes import EXPECTED, provoke

pytestmark = pytest.mark.node


@pytest.fixture(scope="module")
def outcomes(node, node_admin, tmp_path_factory):
    return provoke(node, node_admin, tmp_path_factory.mktemp("volume"))


@pytest.mark.parametrize("name", EXPECTED)
def test_the_cause_is_named_in_the_status_and_in_an_event(outcomes, name):
    reason, words = EXPECTED[name]
    conditions, events, _ = outcomes[name]
    ready = conditions["Ready"]
    assert (ready["status"], ready["reason"], conditions["Stalled"]["reason"]) == ("False", reason, reason), (
        ready
    )
    assert words in ready["message"]
    assert conditions["Reconciling"]["status"] == "False"
    assert ("Warning", reason) in [(event["type"], event["reason"]) for event in events]
    about_credentials = reason in ("SecretMissing", "SecretMalformed", "RegistryRefused", "ModelGated")
    assert conditions["CredentialsReady"]["status"] == str(not about_credentials)
