"""A resource and the operator's settings in, Kubernetes objects out. Nothing here does I/O."""

from collections.abc import Sequence

from tokenyard_api.notices import Notice
from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render.config import Pins, config_map
from tokenyard_operator.render.deployments import deployment, first_replicas
from tokenyard_operator.render.exposure import Exposure, exposure_of
from tokenyard_operator.render.frontend import frontend_pod, limit_memory
from tokenyard_operator.render.names import FRONTEND, Json, Role, roles
from tokenyard_operator.render.pods import customize
from tokenyard_operator.render.policies import disruption_budget, frontend_policy, pool_policy
from tokenyard_operator.render.services import frontend_service, pool_service
from tokenyard_operator.render.worker import tolerate_gpu_taints, worker_pod
from tokenyard_operator.settings import Settings


def render(resource: InferenceDeployment, settings: Settings) -> list[Json]:
    """What a new resource becomes, except for its Secrets. Raises `TemplateRefused`."""
    templates = {role: pod_template(resource, role, settings) for role in roles(resource.spec)}
    return [
        *surroundings(resource, settings, exposure_of(resource, settings)),
        config_map(resource, settings, templates.values(), Pins({}, {}), Notice()),
        *(deployment(resource, role, pod, first_replicas(resource, role)) for role, pod in templates.items()),
    ]


def surroundings(resource: InferenceDeployment, settings: Settings, exposure: Exposure) -> list[Json]:
    """The objects around the pods. The policies come first, so that no Service opens before them."""
    spec, objects = resource.spec, []
    if spec.network_policy or exposure.peers is not None:
        objects.append(frontend_policy(resource, settings, exposure.peers))
    if spec.network_policy:
        objects += [pool_policy(resource, pool, settings) for pool in spec.pools]
    objects += [frontend_service(resource, exposure), *(pool_service(resource, pool) for pool in spec.pools)]
    if spec.disruption_budget:
        objects += [disruption_budget(resource, role) for role in roles(spec)]
    return objects


def pod_template(
    resource: InferenceDeployment, role: Role, settings: Settings, account_secrets: Sequence[str] = ()
) -> Json:
    """`account_secrets` are the pull secrets of the ServiceAccount that the pod runs as."""
    if role != FRONTEND:
        template = customize(worker_pod(resource, role, settings), resource, role, settings, account_secrets)
        return tolerate_gpu_taints(template, resource.spec.pools[role])
    template = customize(frontend_pod(resource, settings), resource, role, settings, account_secrets)
    return limit_memory(template, resource.spec)
