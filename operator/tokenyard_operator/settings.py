"""The operator's settings: the part of the chart's values that it reads, under the same names."""

from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import Field

from tokenyard_api.resource.peers import Peers
from tokenyard_api.resource.schema import Fragment, Model, ObjectName, Word

# Credentials in a URL would show in every pod spec.
Url = Annotated[str, Field(pattern=r"^(https?://[^@\s]+)?$")]


class Images(Model):
    light: Word = "unset.invalid/images.light"
    """The operator, frontend, sidecar and mock, built from Dockerfile.operator."""
    worker: Word = "unset.invalid/images.worker"
    """The default engine image, built from Dockerfile.worker."""


class PullSecret(Model):
    name: str = ""
    """A pull Secret in the operator's namespace. The operator's own pod uses it too."""
    namespaces: list[str] = []
    """Names or patterns, such as `team-*`, of the namespaces that may get a copy."""

    def shared_with(self, namespace: str) -> bool:
        return bool(self.name) and any(fnmatchcase(namespace, pattern) for pattern in self.namespaces)


class PodTemplates(Model):
    workers: Fragment = {}
    """Merged into every worker pod, before the resource's own template."""
    frontend: Fragment = {}
    """Merged into every frontend pod, before the resource's own template."""


class Preflight(Model):
    resources: Fragment = {
        "requests": {"cpu": "100m", "memory": "256Mi"},
        "limits": {"cpu": "2", "memory": "4Gi"},
    }
    """Its engine's. They must fit beside a worker, and within any LimitRange and quota."""


class Proxy(Model):
    url: Url = ""
    """The HTTP proxy through which engines download."""
    no_proxy: list[str] = []
    """Hosts that engines reach directly, besides the cluster's own."""


class Allow(Model):
    """What a resource's `podTemplate` may ask for, beyond the `restricted` Pod Security profile."""

    host_paths: bool = False
    """Volumes that reach the node or its network, such as `hostPath` and `nfs`."""
    host_namespaces: bool = False
    """`hostNetwork`, `hostPID`, `hostIPC` and host ports."""
    privileged: bool = False
    """Privileged containers, added capabilities, root, and loosened security profiles."""
    service_accounts: list[ObjectName] = []
    """ServiceAccounts that pods may run as, with their tokens."""


class Monitoring(Model):
    namespaces: list[ObjectName] = []
    """Namespaces whose pods may read metrics, such as that of Prometheus."""
    pod_monitor: bool = False
    """Make a PodMonitor for the operator, frontends and workers. It needs the Prometheus operator."""
    alerts: bool = False
    """Make a PrometheusRule with alerts. It needs the Prometheus operator."""
    dashboard: bool = False
    """Make a ConfigMap with a dashboard, labelled for Grafana's sidecar."""
    labels: dict[str, str] = {}
    """For those three, if your Prometheus selects them by label."""


class Tracing(Model):
    endpoint: Url = ""
    """An OTLP/gRPC collector for the spans of frontends and engines, such as `http://collector.otel:4317`."""


class Settings(Model):
    images: Images = Images()
    """No images are published: build them with `make images`. The chart does not install without `light`."""
    pull_secret: PullSecret = PullSecret()
    """One pull Secret for every deployment."""
    pod_templates: PodTemplates = PodTemplates()
    """Defaults for pods. `allow` does not apply to these."""
    preflight: Preflight = Preflight()
    """The pod that checks an edit before `rollout: Replace` stops a worker."""
    run_as_user: Annotated[int, Field(ge=0)] = 65532
    """The UID and file group of every pod. 0 leaves them to a cluster that assigns them, like OpenShift."""
    hub_mirror: Url = ""
    """A server that stands in for huggingface.co."""
    proxy: Proxy = Proxy()
    """For downloads."""
    ca_bundle: str = ""
    """PEM certificates that engines trust for downloads, in place of the image's own."""
    allow: Allow = Allow()
    """Rights that users may give to pods."""
    allow_from: Peers = []
    """The default of `frontend.allowFrom`: who alone may connect to each API, as in a NetworkPolicy."""
    monitoring: Monitoring = Monitoring()
    """Prometheus and Grafana."""
    tracing: Tracing = Tracing()
    """OpenTelemetry."""
    namespaces: list[ObjectName] = []
    """The namespaces to serve, each with a Role. Empty means all, with a ClusterRole."""
    operator_namespace: ObjectName = "tokenyard"
    """Where the operator runs. The chart sets it."""
