"""A resource and the operator's settings in, Kubernetes objects out. Nothing here does I/O."""

from collections.abc import Sequence

from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render.config import config_map
from tokenyard_operator.render.deployments import deployment, first_replicas
from tokenyard_operator.render.frontend import frontend_pod
from tokenyard_operator.render.names import FRONTEND, Json, Role, roles
from tokenyard_operator.render.pods import customize
from tokenyard_operator.render.policies import disruption_budget, network_policy
from tokenyard_operator.render.services import frontend_service, pool_service
from tokenyard_operator.render.worker import worker_pod
from tokenyard_operator.settings import Settings


def render(resource: InferenceDeployment, settings: Settings) -> list[Json]:
    """What a new resource becomes, except for its Secrets. Raises `TemplateRefused`."""
    templates = {role: pod_template(resource, role, settings) for role in roles(resource.spec)}
    return [
        *surroundings(resource, settings),
        config_map(resource, settings, templates.values(), known={}),
        *(deployment(resource, role, pod, first_replicas(resource, role)) for role, pod in templates.items()),
    ]


def surroundings(resource: InferenceDeployment, settings: Settings) -> list[Json]:
    """The objects that do not depend on which pods run."""
    spec = resource.spec
    objects = [frontend_service(resource), *(pool_service(resource, pool) for pool in spec.pools)]
    if spec.network_policy:
        objects += [network_policy(resource, role, settings) for role in roles(spec)]
    if spec.disruption_budget:
        objects += [disruption_budget(resource, role) for role in roles(spec)]
    return objects


def pod_template(
    resource: InferenceDeployment, role: Role, settings: Settings, account_secrets: Sequence[str] = ()
) -> Json:
    """`account_secrets` are the pull secrets of the ServiceAccount that the pod runs as."""
    pod = frontend_pod(resource, settings) if role == FRONTEND else worker_pod(resource, role, settings)
    return customize(pod, resource, role, settings, account_secrets)
