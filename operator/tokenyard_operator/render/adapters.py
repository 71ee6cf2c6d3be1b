"""The list of adapters: an entry of the ConfigMap, which frontends and sidecars read as it changes."""

import msgspec

from tokenyard_api.adapters import Adapter
from tokenyard_api.resource import InferenceDeployment
from tokenyard_api.resource.spec import Spec
from tokenyard_operator.render.names import Json, config_name

ENTRY = "adapters.json"
_FOLDER = "/etc/tokenyard/adapters"


def adapters_of(spec: Spec) -> list[Adapter]:
    return [Adapter(each.name, each.source, each.revision or "") for each in spec.adapters]


def adapter_list(spec: Spec) -> str:
    return msgspec.json.encode(adapters_of(spec)).decode()


def adapter_file(spec: Spec) -> str | None:
    return f"{_FOLDER}/{ENTRY}" if spec.capabilities.lora else None


def adapter_mounts(spec: Spec) -> list[Json]:
    return [{"name": "adapters", "mountPath": _FOLDER, "readOnly": True}] if spec.capabilities.lora else []


def adapter_volumes(resource: InferenceDeployment) -> list[Json]:
    source = {"name": config_name(resource), "items": [{"key": ENTRY, "path": ENTRY}], "optional": True}
    return [{"name": "adapters", "configMap": source}] if resource.spec.capabilities.lora else []
