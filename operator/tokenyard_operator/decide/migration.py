"""Reads a resource that 0.1.0 stored as its owner meant it.

That release's CRD wrote `waitForWorker: 30s` into every resource, and took it for "unset". Taken at its word,
it would fail each request that wakes a deployment from zero. The operator may not edit a spec, so it notes in
the status that the value is inherited, until the user changes it.
"""

from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render.merge import merge
from tokenyard_operator.render.names import Json

_WAIT_FOR_WORKER = "frontend.limits.waitForWorker"


def inherited_defaults(body: Json) -> list[str]:
    status = body.get("status", {})
    # Every later operator reports whom the API admits.
    of_first_release = bool(status.get("observedGeneration")) and "admits" not in status
    inherited = of_first_release or _WAIT_FOR_WORKER in status.get("inheritedDefaults", [])
    value = body["spec"].get("frontend", {}).get("limits", {}).get("waitForWorker")
    return [_WAIT_FOR_WORKER] if inherited and value == "30s" else []


def read_resource(body: Json) -> InferenceDeployment:
    """Raises `InvalidResource`."""
    inherited = inherited_defaults(body)
    if inherited:
        body = merge(body, {"spec": {"frontend": {"limits": {"waitForWorker": None}}}})
    return InferenceDeployment.parse(merge(body, {"status": {"inheritedDefaults": inherited}}))
