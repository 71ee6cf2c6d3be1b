"""The ConfigMap of what engines need to download: pinned commits, adapters, and the CA bundle.

A pod refers to its commit by an optional key, so writing the commit there later restarts nothing.
"""

import json
from collections.abc import Iterable, Mapping

from tokenyard_api.resource import InferenceDeployment
from tokenyard_api.resource.spec import Spec
from tokenyard_operator.render import adapters
from tokenyard_operator.render.names import Json, config_name, digest, metadata
from tokenyard_operator.settings import Settings

CA_BUNDLE = "ca-bundle.crt"


def commit_key(spec: Spec) -> str:
    # The mock makes its commit up, which must not pin a real engine.
    return "commit-" + digest([spec.model, spec.revision or "main", spec.engine.server == "mock"])


def config_map(
    resource: InferenceDeployment, settings: Settings, templates: Iterable[Json], known: Mapping[str, str]
) -> Json:
    """Keeps each of the `known` entries for as long as one of the pod templates refers to it."""
    text = json.dumps(list(templates))
    data = {**known, adapters.ENTRY: adapters.adapter_list(resource.spec)}
    data |= {CA_BUNDLE: settings.ca_bundle} if settings.ca_bundle else {}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata(resource, config_name(resource)),
        "data": {key: value for key, value in data.items() if key in text},
    }
