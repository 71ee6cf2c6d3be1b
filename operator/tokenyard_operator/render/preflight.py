"""The pod that tries a worker's new template without a GPU, before `Replace` stops a working pod."""

from tokenyard_api.options import PoolName
from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render.caches import POD_CACHE, compile_variables
from tokenyard_operator.render.engine import preflight_command
from tokenyard_operator.render.merge import merge
from tokenyard_operator.render.names import PREFLIGHT, REVISION, Json, metadata, name_of, selector
from tokenyard_operator.render.pods import variables
from tokenyard_operator.render.worker import ENGINE, SIDECAR
from tokenyard_operator.settings import Settings

_RUNS_ONCE = dict.fromkeys(
    ("restartPolicy", "ports", "startupProbe", "readinessProbe", "livenessProbe", "lifecycle")
)
# What vLLM finds out about a model without a GPU must not be cached where workers with one read it.
_VARIABLES = {
    "NVIDIA_VISIBLE_DEVICES": "void",
    "VLLM_CACHE_ROOT": f"{POD_CACHE}/vllm",
    **compile_variables(POD_CACHE),
}


def preflight_pod(
    resource: InferenceDeployment, pool: PoolName, settings: Settings, revision: str, template: Json
) -> Json:
    (engine,) = (container for container in template["spec"]["containers"] if container["name"] == ENGINE)
    checking = {
        "name": ENGINE,
        "command": preflight_command(engine.get("command", [])),
        "env": variables(_VARIABLES),
        "resources": settings.preflight.resources | {"$patch": "replace"},
    }
    # Beside a worker, the image is pulled where it will be needed, and a ReadWriteOnce claim attaches.
    beside = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": selector(resource, pool)},
    }
    near = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": beside}]}
    changes = {
        # So that it passes by itself once the image is pushed, or access to the model is granted.
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 1,
        "initContainers": [{"name": SIDECAR, "command": ["python3", "-c", "pass"], **_RUNS_ONCE}],
        "containers": [checking | _RUNS_ONCE],
        "affinity": {"podAffinity": near, "podAntiAffinity": None},
        "topologySpreadConstraints": None,
        "resourceClaims": None,
    }
    own = metadata(resource, name_of(resource, f"{PREFLIGHT}-{revision}"), PREFLIGHT)
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": merge(template["metadata"], merge(own, {"labels": {REVISION: revision}})),
        "spec": merge(template["spec"] | {"containers": [engine]}, changes),
    }
