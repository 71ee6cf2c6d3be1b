"""Finds edits from outside, from the API server's record of who wrote which field.

A forced apply puts back what was changed or removed, but leaves what was added. What another controller added
is its business. To remove what a person added with kubectl, the operator first makes itself the owner of
those fields, so that leaving them out of its apply deletes them.
"""

from collections.abc import Iterator
from copy import deepcopy

from tokenyard_operator.cluster.api import FIELD_MANAGER
from tokenyard_operator.render.names import Json, digest

FieldPath = tuple[str, ...]

_OUR_PARTS = ("spec", "data", "binaryData")
_SPARED = (
    # Where `kubectl rollout restart` writes.
    ("f:spec", "f:template", "f:metadata", "f:annotations"),
    # Removing these would open the API to everyone.
    ("f:spec", "f:loadBalancerSourceRanges"),
)


def fingerprint(body: Json) -> str:
    """Changes with anything that the operator may have set, and not with what controllers report."""
    return digest([body["metadata"]["uid"], _settable(body)])


def was_edited(body: Json) -> bool:
    entries = body["metadata"].get("managedFields", [])
    return any(_is_kubectl(entry) and _fields(entry) for entry in entries)


def reclaiming_patch(body: Json, from_everyone: bool = False) -> Json:
    """`from_everyone` is for a restored object, all of whose fields the tool that restored it owns."""
    entries = body["metadata"].get("managedFields", [])
    mine = deepcopy(next((entry for entry in entries if _is_ours(entry)), None)) or {
        "manager": FIELD_MANAGER,
        "operation": "Apply",
        "apiVersion": body["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": {},
    }
    others = [entry for entry in entries if not _is_ours(entry)]
    taken = [entry for entry in others if (from_everyone or _is_kubectl(entry)) and _fields(entry)]
    for path in (path for entry in taken for path in _fields(entry)):
        node = mine["fieldsV1"]
        for step in path:
            node = node.setdefault(step, {})
    kept = [entry for entry in others if entry not in taken]
    return {
        "metadata": {"resourceVersion": body["metadata"]["resourceVersion"], "managedFields": [mine, *kept]}
    }


def changed_fields(before: Json, after: Json) -> list[str]:
    """Their paths, and never their values."""
    return list(_differences(_settable(before), _settable(after), ""))


def _settable(body: Json) -> Json:
    meta = body["metadata"]
    notes = {k: v for k, v in meta.get("annotations", {}).items() if k != "deployment.kubernetes.io/revision"}
    parts = {part: body.get(part) for part in _OUR_PARTS}
    return {"metadata": {"labels": meta.get("labels"), "annotations": notes}} | parts


def _differences(before: object, after: object, path: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in sorted(before.keys() | after.keys()):
            yield from _differences(before.get(key), after.get(key), f"{path}.{key}")
    elif before != after:
        yield path.removeprefix(".")


def _is_ours(entry: Json) -> bool:
    return bool(entry["manager"] == FIELD_MANAGER and entry["operation"] == "Apply")


def _is_kubectl(entry: Json) -> bool:
    return str(entry["manager"]).startswith("kubectl")


def _fields(entry: Json) -> list[FieldPath]:
    ours = {part: fields for part, fields in entry.get("fieldsV1", {}).items() if part[2:] in _OUR_PARTS}
    return [path for path in _leaves(ours) if not any(path[: len(each)] == each for each in _SPARED)]


def _leaves(fields: Json, path: FieldPath = ()) -> Iterator[FieldPath]:
    for step, children in fields.items():
        yield from _leaves(children, (*path, step)) if children else [(*path, step)]
