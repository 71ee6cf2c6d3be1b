"""The frontend's pod."""

from math import ceil

from tokenyard_api.capabilities import options_for
from tokenyard_api.options import FRONTEND_STATUS_PORT, HTTP_PORT, LINK_PORT, FrontendOptions
from tokenyard_api.resource import InferenceDeployment
from tokenyard_api.resource.schema import seconds, size_in_bytes
from tokenyard_api.resource.spec import Spec
from tokenyard_operator.render.adapters import adapter_file, adapter_mounts, adapter_volumes
from tokenyard_operator.render.merge import merge
from tokenyard_operator.render.names import FRONTEND, Json, name_of
from tokenyard_operator.render.pods import LINK_MOUNT, LINK_TLS, container, pod, probe
from tokenyard_operator.settings import Settings

API_KEYS = "/etc/tokenyard/api-keys"

_KEYS_VOLUME = "api-keys"
_REQUESTS = {"cpu": "100m", "memory": "256Mi"}


def frontend_pod(resource: InferenceDeployment, settings: Settings) -> Json:
    spec, options = resource.spec, _options(resource, settings)
    mounts, volumes = [LINK_MOUNT, *adapter_mounts(spec)], adapter_volumes(resource)
    if keys := spec.credentials.api_keys:
        mounts.append({"name": _KEYS_VOLUME, "mountPath": API_KEYS, "readOnly": True})
        # Without the Secret the folder is empty, and no key opens the door.
        volumes.append({"name": _KEYS_VOLUME, "secret": {"secretName": keys.secret, "optional": True}})
    # Kubernetes makes a limit the request too, unless we set one, which might then exceed it.
    requests = {
        name: value for name, value in _REQUESTS.items() if name not in spec.frontend.resources.limits
    }
    frontend = container(FRONTEND, settings.images.light, options.command(), mounts) | {
        "ports": [
            {"name": "http", "containerPort": HTTP_PORT},
            {"name": "status", "containerPort": FRONTEND_STATUS_PORT},
        ],
        "resources": merge({"requests": requests}, spec.frontend.resources.model_dump(exclude_defaults=True)),
        "startupProbe": probe("/live", FRONTEND_STATUS_PORT, period=1, failures=300),
        "readinessProbe": probe("/ready", FRONTEND_STATUS_PORT, period=2, failures=5),
        "livenessProbe": probe("/live", FRONTEND_STATUS_PORT, period=10, failures=6),
    }
    parts = {
        "containers": [frontend],
        "volumes": volumes,
        "terminationGracePeriodSeconds": ceil(options.drain_timeout) + 10,
    }
    return pod(resource, FRONTEND, settings, FRONTEND, parts)


def has_api_keys(template: Json) -> bool:
    return any(volume["name"] == _KEYS_VOLUME for volume in template["spec"].get("volumes", []))


def wait_for_worker(spec: Spec) -> float:
    """By default, a request that wakes a deployment is held for as long as its engine may take to start."""
    chosen = seconds(spec.frontend.limits.wait_for_worker)
    wakes = spec.scales_to_zero and chosen == FrontendOptions.wait_for_worker
    return chosen + seconds(spec.engine.startup_timeout) if wakes else chosen


def _options(resource: InferenceDeployment, settings: Settings) -> FrontendOptions:
    spec, limits = resource.spec, resource.spec.frontend.limits
    return FrontendOptions(
        served_name=spec.name,
        workers=tuple(f"{name_of(resource, pool)}:{LINK_PORT}" for pool in spec.pools),
        link_tls=LINK_TLS,
        api_keys=API_KEYS if spec.credentials.api_keys else None,
        queue=limits.queue,
        wait_for_worker=wait_for_worker(spec),
        scales_to_zero=spec.scales_to_zero,
        adapters=adapter_file(spec),
        otlp_endpoint=settings.tracing.endpoint or None,
        body_size=size_in_bytes(limits.body_size),
        body_timeout=seconds(limits.body_timeout),
        nesting=limits.nesting,
        choices=limits.choices,
        list_length=limits.list_length,
        media_host=tuple(spec.media_hosts),
        images=limits.images,
        image_size=size_in_bytes(limits.image_size),
        image_pixels=limits.image_pixels,
        image_timeout=seconds(limits.image_timeout),
        keep_alive=seconds(limits.keep_alive),
        drain_timeout=seconds(limits.drain_timeout),
        **options_for(FrontendOptions, spec),
    )
