"""The notice: an entry of the ConfigMap that tells frontends what no worker can, while they have none."""

from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render.names import Json, config_name

ENTRY = "notice.json"
_FOLDER = "/etc/tokenyard/notice"

NOTICE_FILE = f"{_FOLDER}/{ENTRY}"
NOTICE_MOUNT = {"name": "notice", "mountPath": _FOLDER, "readOnly": True}


def notice_volume(resource: InferenceDeployment) -> Json:
    source = {"name": config_name(resource), "items": [{"key": ENTRY, "path": ENTRY}], "optional": True}
    return {"name": "notice", "configMap": source}
