"""The API's exposure during a rollout: what closes does so at once, and what opens waits."""

from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.decide.observed import Observed
from tokenyard_operator.decide.rollout import Rollout, WorkersApi
from tokenyard_operator.render.exposure import Exposure, exposure_of
from tokenyard_operator.render.names import FRONTEND, Json
from tokenyard_operator.render.pods import has_safe_defaults
from tokenyard_operator.render.policies import admitted_peers
from tokenyard_operator.settings import Settings

# From the least exposed to the most.
_SERVICE_TYPES = ("ClusterIP", "NodePort", "LoadBalancer")


def expose(
    resource: InferenceDeployment,
    settings: Settings,
    frontend: Rollout,
    workers: WorkersApi,
    observed: Observed,
) -> Exposure:
    # An upgrade cuts no client off: a new default reaches the policy together with the pods.
    safe_defaults = frontend.running is None or has_safe_defaults(frontend.running.template)
    wanted = exposure_of(resource, settings, safe_defaults)
    alive = [pod for pod in observed.pods_of(FRONTEND) if pod.alive]
    if len(frontend.updated(observed)) == len(alive) and workers != WorkersApi.BOTH:
        return wanted
    return _narrower(wanted, _current(observed))


def _current(observed: Observed) -> Exposure:
    policy = next(iter(observed.find("NetworkPolicy", FRONTEND)), None)
    peers = admitted_peers(policy) if policy else None
    for service in observed.find("Service", FRONTEND):
        return Exposure(service["spec"]["type"], service["metadata"].get("annotations", {}), peers)
    return Exposure("ClusterIP", {}, peers)


def _narrower(wanted: Exposure, current: Exposure) -> Exposure:
    types = (wanted.service_type, current.service_type)
    service_type = next(kind for kind in _SERVICE_TYPES if kind in types)
    annotations = wanted.annotations
    if service_type == "LoadBalancer":
        # Changing or removing one may make it public.
        annotations = wanted.annotations | current.annotations
    return Exposure(service_type, annotations, _common_peers(wanted.peers, current.peers))


def _common_peers(wanted: list[Json] | None, current: list[Json] | None) -> list[Json] | None:
    if wanted is None:
        return current
    if current is None:
        return wanted
    return [peer for peer in wanted if peer in current]
