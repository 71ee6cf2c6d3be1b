"""What in a `podTemplate` breaks or bypasses the operator's own parts.

It is all applied, because someone may mean it. Most often it comes from a manifest for plain `vllm serve`.
"""

from collections.abc import Iterator

from tokenyard_api.resource.spec import Frontend, Pool
from tokenyard_operator.render.devices import GPU_CLAIM, misplaced_gpus
from tokenyard_operator.render.names import ENGINE, Json
from tokenyard_operator.render.pods import container_named
from tokenyard_operator.render.rights import containers_of

_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
_HANDLERS = ("httpGet", "tcpSocket", "grpc", "exec")
# Any volume can stand in for these.
_INTERCHANGEABLE = ("cache", "scratch", "shm")


def hazards(plain: Json, template: Json, part: Pool | Frontend) -> Iterator[str]:
    """`plain` is the same pod without any template."""
    for ours in containers_of(plain):
        for hazard in _of_container(ours, container_named(template, ours["name"])):
            yield f"gives container {ours['name']} {hazard}"

    volumes = {volume["name"]: volume for volume in template["spec"].get("volumes", [])}
    for ours in plain["spec"].get("volumes", []):
        name = ours["name"]
        if name not in volumes or (name not in _INTERCHANGEABLE and volumes[name] != ours):
            yield f"replaces or removes the operator's volume {name}: give yours another name"

    needed = plain["spec"].get("terminationGracePeriodSeconds", 0)
    grace = template["spec"].get("terminationGracePeriodSeconds", 0)
    if isinstance(grace, int) and grace < needed:
        yield "shortens terminationGracePeriodSeconds, which cuts requests off: set drainTimeout instead"
    if isinstance(part, Pool):
        yield from _of_gpus(container_named(template, ENGINE).get("resources", {}), part)


def _of_container(ours: Json, theirs: Json) -> Iterator[str]:
    if theirs.get("command") != ours.get("command"):
        yield "another command, so the resource's fields do not reach it"
    if theirs.get("args") != ours.get("args"):
        yield "args, which are neither split nor checked: vLLM's flags belong in engine.args"
    for probe in _PROBES:
        if _handlers(theirs.get(probe)) not in (_handlers(ours.get(probe)), *_added_probes(ours, probe)):
            yield f"a {probe} that does not ask the operator's status port: change only its timing"
    if ours.get("lifecycle", {}).get("preStop") not in (None, theirs.get("lifecycle", {}).get("preStop")):
        yield "another preStop hook or none, so requests are not drained"
    mounted = {mount["mountPath"]: mount.get("name") for mount in theirs.get("volumeMounts", [])}
    for mount in ours.get("volumeMounts", []):
        if mount["name"] not in _INTERCHANGEABLE and mounted.get(mount["mountPath"]) != mount["name"]:
            yield f"another mount or none at {mount['mountPath']}, where it reads the volume {mount['name']}"


def _handlers(probe: object) -> Json:
    return {name: probe[name] for name in _HANDLERS if name in probe} if isinstance(probe, dict) else {}


def _added_probes(ours: Json, probe: str) -> list[Json]:
    """A probe that we do not set may ask what one of ours asks."""
    return [] if probe in ours else [_handlers(ours.get(other)) for other in _PROBES]


def _of_gpus(resources: Json, pool: Pool) -> Iterator[str]:
    if name := misplaced_gpus(resources.get("requests", {}) | resources.get("limits", {}), pool):
        yield f"gives the engine another amount of {name} than it is told of: use gpus and gpuResource"
    claims = resources.get("claims")
    if pool.gpu_claim and not (isinstance(claims, list) and {"name": GPU_CLAIM} in claims):
        yield f"replaces the engine's resources.claims: list {{name: {GPU_CLAIM}}} too, or it gets no GPU"
    elif claims and not pool.gpu_claim:
        yield "gives the engine a resource claim: if that is for GPUs, use gpuClaim"
