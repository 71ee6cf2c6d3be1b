"""Finds manual edits, from the API server's record of who wrote which field.

A forced apply puts back what was changed or removed, but leaves what was added. To remove that too, the
operator first makes itself the owner of those fields, so that leaving them out of its apply deletes them.
"""

from collections.abc import Iterator
from copy import deepcopy

from tokenyard_operator.cluster.api import FIELD_MANAGER
from tokenyard_operator.render.names import Json, digest

FieldPath = tuple[str, ...]

# Where `kubectl rollout restart` writes.
_POD_ANNOTATIONS = ("f:spec", "f:template", "f:metadata", "f:annotations")
_OUR_PARTS = ("f:spec", "f:data", "f:binaryData")


def fingerprint(body: Json) -> str:
    """Changes with anything that the operator may have set, and not with what controllers report."""
    meta = body["metadata"]
    notes = {k: v for k, v in meta.get("annotations", {}).items() if k != "deployment.kubernetes.io/revision"}
    return digest([meta["uid"], meta.get("labels"), notes, body.get("spec"), body.get("data")])


def was_edited(body: Json) -> bool:
    return any(_manual_fields(entry) for entry in body["metadata"].get("managedFields", []))


def reclaiming_patch(body: Json) -> Json:
    entries = body["metadata"]["managedFields"]
    mine = deepcopy(next((entry for entry in entries if _is_ours(entry)), None)) or {
        "manager": FIELD_MANAGER,
        "operation": "Apply",
        "apiVersion": body["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": {},
    }
    for path in (path for entry in entries for path in _manual_fields(entry)):
        node = mine["fieldsV1"]
        for step in path:
            node = node.setdefault(step, {})
    others = [entry for entry in entries if not _is_ours(entry) and not _manual_fields(entry)]
    return {
        "metadata": {"resourceVersion": body["metadata"]["resourceVersion"], "managedFields": [mine, *others]}
    }


def _is_ours(entry: Json) -> bool:
    return bool(entry["manager"] == FIELD_MANAGER and entry["operation"] == "Apply")


def _manual_fields(entry: Json) -> list[FieldPath]:
    if _is_ours(entry):
        return []
    ours = {part: fields for part, fields in entry.get("fieldsV1", {}).items() if part in _OUR_PARTS}
    return [path for path in _leaves(ours) if path[: len(_POD_ANNOTATIONS)] != _POD_ANNOTATIONS]


def _leaves(fields: Json, path: FieldPath = ()) -> Iterator[FieldPath]:
    for step, children in fields.items():
        yield from _leaves(children, (*path, step)) if children else [(*path, step)]
