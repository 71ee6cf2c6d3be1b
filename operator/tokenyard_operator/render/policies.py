"""NetworkPolicies and PodDisruptionBudgets."""

from tokenyard_api.options import (
    FRONTEND_STATUS_PORT,
    HTTP_PORT,
    LINK_PORT,
    PIPE_PORT,
    SIDECAR_STATUS_PORT,
    PoolName,
)
from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render.names import FRONTEND, Json, Role, metadata, name_of, selector
from tokenyard_operator.render.transfers import FIRST_PORT, LAST_PORT, disaggregated
from tokenyard_operator.settings import Settings


def frontend_policy(resource: InferenceDeployment, settings: Settings, peers: list[Json] | None) -> Json:
    """`peers` may reach the API. None admits everyone."""
    api: Json = {"ports": [{"port": HTTP_PORT}]}
    ingress = []
    if peers is None:
        ingress.append(api)
    elif peers:  # To Kubernetes, an empty `from` would mean everyone.
        ingress.append(api | {"from": peers})
    readers = [settings.operator_namespace, *settings.monitoring.namespaces]
    return _policy(resource, FRONTEND, [*ingress, _from_namespaces(FRONTEND_STATUS_PORT, readers)])


def admitted_peers(policy: Json) -> list[Json] | None:
    """The `peers` from which a frontend's policy was made."""
    rules = policy["spec"].get("ingress", [])
    for_api = (rule for rule in rules if any(port.get("port") == HTTP_PORT for port in rule.get("ports", [])))
    return next((rule.get("from") for rule in for_api), [])


def pool_policy(resource: InferenceDeployment, pool: PoolName, settings: Settings) -> Json:
    frontends = {"podSelector": {"matchLabels": selector(resource, FRONTEND)}}
    ingress: list[Json] = [{"ports": [{"port": LINK_PORT}, {"port": PIPE_PORT}], "from": [frontends]}]
    # The kubelet is always let in.
    if scrapers := settings.monitoring.namespaces:
        ingress.append(_from_namespaces(SIDECAR_STATUS_PORT, scrapers))
    if disaggregated(resource.spec):
        peers = [{"podSelector": {"matchLabels": selector(resource, p)}} for p in resource.spec.pools]
        ingress.append({"ports": [{"port": FIRST_PORT, "endPort": LAST_PORT}], "from": peers})
    return _policy(resource, pool, ingress)


def _policy(resource: InferenceDeployment, role: Role, ingress: list[Json]) -> Json:
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": metadata(resource, name_of(resource, role), role),
        "spec": {
            "podSelector": {"matchLabels": selector(resource, role)},
            "policyTypes": ["Ingress"],
            "ingress": ingress,
        },
    }


def _from_namespaces(port: int, names: list[str]) -> Json:
    peers = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}} for name in names]
    return {"ports": [{"port": port}], "from": peers}


def disruption_budget(resource: InferenceDeployment, role: Role) -> Json:
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": metadata(resource, name_of(resource, role), role),
        "spec": {
            "selector": {"matchLabels": selector(resource, role)},
            "maxUnavailable": 1,
            # Or a pod that can never start would block a node's drain.
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    }
