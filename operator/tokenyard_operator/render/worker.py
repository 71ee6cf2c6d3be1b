"""A worker's pod: the engine, and the sidecar through which frontends reach it."""

from dataclasses import replace
from math import ceil

from tokenyard_api import cpu
from tokenyard_api.options import LINK_PORT, PIPE_PORT, SIDECAR_STATUS_PORT, PoolName
from tokenyard_api.resource import InferenceDeployment
from tokenyard_api.resource.schema import seconds
from tokenyard_api.resource.spec import Pool, Spec
from tokenyard_operator.render.adapters import adapter_mounts, adapter_volumes
from tokenyard_operator.render.caches import cache_variables
from tokenyard_operator.render.downloads import Access, downloading, storage
from tokenyard_operator.render.engine import engine_command, sidecar_options
from tokenyard_operator.render.flags import take, user_flags
from tokenyard_operator.render.merge import TemplateRefused, merge
from tokenyard_operator.render.names import Json
from tokenyard_operator.render.offloading import offloading_resources, shared_memory_size
from tokenyard_operator.render.pods import LINK_MOUNT, container, pod, probe, variables
from tokenyard_operator.render.transfers import transfer_variables
from tokenyard_operator.settings import Settings

ENGINE = "engine"
SIDECAR = "sidecar"

_NVIDIA_GPU = "nvidia.com/gpu"
# The host name is the node's with `hostNetwork`, and a template may set it.
_POD_NAME = {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}

# The root is read-only, and the UID may have no entry in /etc/passwd, where torch looks for a name.
_ANY_USER = {"HOME": "/tmp", "USER": "tokenyard"}
# vLLM would post its hardware and settings to its makers, and the hub's client its versions.
_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# The sidecar starts a drain only for its own pod, so the kubelet cannot ask over HTTP.
_DRAIN = f"""\
from http.client import HTTPConnection
sidecar = HTTPConnection("127.0.0.1", {SIDECAR_STATUS_PORT})
sidecar.request("POST", "/drain")
sidecar.getresponse()
"""


def worker_pod(resource: InferenceDeployment, name: PoolName, settings: Settings) -> Json:
    spec, pool = resource.spec, resource.spec.pools[name]
    _check_gpus(pool)
    _check_no_engine_key(spec, name)
    files, downloads = storage(resource), downloading(resource, settings)
    shared_memory = {
        "name": "shm",
        "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory_size(spec, name)},
    }
    parts: Json = {
        "initContainers": [_sidecar(spec, name, settings, files)],
        "containers": [_engine(spec, name, settings, files, downloads)],
        "volumes": [shared_memory, *files.volumes, *downloads.volumes, *adapter_volumes(resource)],
        "terminationGracePeriodSeconds": ceil(sidecar_options(spec, name).drain_timeout) + 30,
    }
    return pod(resource, name, settings, ENGINE, parts)


def tolerate_gpu_taints(template: Json, pool: Pool) -> Json:
    """Done last, because a template's list of tolerations replaces any before it."""
    if not pool.gpus:
        return template
    keys = [pool.gpu_resource]
    if pool.gpu_resource.startswith("nvidia.com/") and pool.gpu_resource != _NVIDIA_GPU:
        # A node that offers slices of its GPUs has the taint of whole ones.
        keys.append(_NVIDIA_GPU)
    given = template["spec"].get("tolerations", [])
    if not isinstance(given, list):
        raise TemplateRefused("podTemplate.spec.tolerations must be a list")
    needed = ({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys)
    return merge(template, {"spec": {"tolerations": given + [each for each in needed if each not in given]}})


def _check_gpus(pool: Pool) -> None:
    """The CRD's rules cannot see amounts, which have no type."""
    for kind, amounts in pool.resources:
        for name, amount in amounts.items():
            wanted = pool.gpus if name == pool.gpu_resource else 0 if name.endswith("/gpu") else amount
            if str(amount) != str(wanted):
                raise TemplateRefused(f"resources.{kind} cannot set {name}: use gpus and gpuResource")


def _check_no_engine_key(spec: Spec, name: PoolName) -> None:
    """The bridge refuses one itself. vllm-rs would take it, and the frontends would still let everyone in."""
    key, _ = take(user_flags(spec, name).for_engine, "--api-key")
    in_environment = any(variable.name == "VLLM_API_KEY" for variable in spec.pools[name].env)
    if spec.engine.server == "vllm-rs" and (key or in_environment):
        raise TemplateRefused(
            "args or env give the engine a key, which guards nothing: use credentials.apiKeys"
        )


def _sidecar(spec: Spec, name: PoolName, settings: Settings, files: Access) -> Json:
    # vllm-rs does not describe its model, so its sidecar reads the files.
    stock = spec.engine.server == "vllm-rs"
    mounts = [LINK_MOUNT, *(mount | {"readOnly": True} for mount in files.mounts if stock)]
    mounts += adapter_mounts(spec)
    command = replace(sidecar_options(spec, name), name="$(POD_NAME)").command()
    flags = user_flags(spec, name).for_engine
    expanded = {"--name=$(POD_NAME)", *(f"--engine-arg={word}" for word in flags)}
    sidecar = container(SIDECAR, settings.images.light, command, mounts, expanded) | {
        "env": [_POD_NAME, *(files.env if stock else [])],
        "restartPolicy": "Always",
        "ports": [
            {"name": "link", "containerPort": LINK_PORT},
            {"name": "pipe", "containerPort": PIPE_PORT},
            {"name": "status", "containerPort": SIDECAR_STATUS_PORT},
        ],
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
        "startupProbe": probe("/live", SIDECAR_STATUS_PORT, period=1, failures=300),
        "livenessProbe": probe("/live", SIDECAR_STATUS_PORT, period=10, failures=3),
    }
    if stock and any("$(" in word for word in flags):
        return merge(sidecar, {"env": _user_variables(spec.pools[name])})
    return sidecar


def _user_variables(pool: Pool) -> list[Json]:
    return [variable.model_dump(exclude_none=True) for variable in pool.env]


def _engine(spec: Spec, name: PoolName, settings: Settings, files: Access, downloads: Access) -> Json:
    pool, mock = spec.pools[name], spec.engine.server == "mock"
    image = spec.engine.image or (settings.images.light if mock else settings.images.worker)
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}, *files.mounts, *downloads.mounts]
    own = variables(_engine_variables(spec, pool, settings))
    command, flags = engine_command(spec, name, settings), user_flags(spec, name).for_engine
    engine = container(ENGINE, image, command, mounts, expanded=flags) | {
        "env": [*own, *files.env, *downloads.env, *transfer_variables(spec, name)],
        "resources": pool.resources.model_dump(exclude_defaults=True),
        "readinessProbe": probe("/engine/ready", SIDECAR_STATUS_PORT, period=2, failures=2),
        # It passes while the model loads, and is patient enough to outlast a restart of the sidecar.
        "livenessProbe": probe("/engine/live", SIDECAR_STATUS_PORT, period=5, failures=9),
        "lifecycle": {"preStop": {"exec": {"command": ["python3", "-c", _DRAIN]}}},
    }
    chosen: Json = {"env": _user_variables(pool)}
    if pool.gpus:
        chosen["resources"] = {"limits": {pool.gpu_resource: pool.gpus}}
    if store := spec.credentials.object_store:
        chosen["envFrom"] = [{"secretRef": {"name": store.secret}}]
    return merge(merge(engine, chosen), offloading_resources(spec, name))


def _engine_variables(spec: Spec, pool: Pool, settings: Settings) -> dict[str, str]:
    values = _ANY_USER | _NO_TELEMETRY | cache_variables(spec)
    if not pool.gpus:
        # The vLLM image asks NVIDIA's runtime for every GPU of the node, unless told otherwise.
        values |= cpu.ENVIRONMENT | {"NVIDIA_VISIBLE_DEVICES": "void"}
    if settings.tracing.endpoint:
        values["OTEL_SERVICE_NAME"] = "tokenyard-engine"
    if spec.engine.stall_timeout:
        # Or vLLM's own limit for a step would end the engine first.
        values["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = str(ceil(seconds(spec.engine.stall_timeout)))
    return values
