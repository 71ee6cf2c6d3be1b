"""NetworkPolicies and PodDisruptionBudgets."""

from tokenyard_api.options import FRONTEND_STATUS_PORT, HTTP_PORT, LINK_PORT, PIPE_PORT, SIDECAR_STATUS_PORT
from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render.names import FRONTEND, Json, Role, metadata, name_of, selector
from tokenyard_operator.render.transfers import FIRST_PORT, LAST_PORT, disaggregated
from tokenyard_operator.settings import Settings


def network_policy(resource: InferenceDeployment, role: Role, settings: Settings) -> Json:
    scrapers = settings.monitoring.namespaces
    ingress: list[Json]
    if role == FRONTEND:
        readers = [settings.operator_namespace, *scrapers]
        ingress = [{"ports": [{"port": HTTP_PORT}]}, _from_namespaces(FRONTEND_STATUS_PORT, readers)]
    else:
        frontends = {"podSelector": {"matchLabels": selector(resource, FRONTEND)}}
        ingress = [{"ports": [{"port": LINK_PORT}, {"port": PIPE_PORT}], "from": [frontends]}]
        # The kubelet is always let in.
        ingress += [_from_namespaces(SIDECAR_STATUS_PORT, scrapers)] if scrapers else []
        if disaggregated(resource.spec):
            peers = [{"podSelector": {"matchLabels": selector(resource, p)}} for p in resource.spec.pools]
            ingress.append({"ports": [{"port": FIRST_PORT, "endPort": LAST_PORT}], "from": peers})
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
