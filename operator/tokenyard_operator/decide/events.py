"""The Event that announces a change of status."""

from datetime import UTC, datetime

from tokenyard_api.resource import API_VERSION, KIND
from tokenyard_operator.decide.observed import condition
from tokenyard_operator.decide.troubles import ADVICE
from tokenyard_operator.render.names import Json


def event_for(resource: Json, status: Json, now: float) -> Json | None:
    """One for each new reason, and for a trouble again in each generation. Progress gets no more."""
    old, new = condition(resource, "Ready"), condition({"status": status}, "Ready")
    is_trouble = new["reason"] in ADVICE
    compared = ("reason", "observedGeneration") if is_trouble else ("reason",)
    if all(old.get(field) == new[field] for field in compared):
        return None
    meta = resource["metadata"]
    stamp = datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds")
    subject = {field: meta[field] for field in ("name", "namespace", "uid")}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{meta['name']}.", "namespace": meta["namespace"]},
        "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **subject},
        "type": "Warning" if is_trouble else "Normal",
        "reason": new["reason"],
        "message": new["message"],
        "source": {"component": "tokenyard"},
        "firstTimestamp": stamp,
        "lastTimestamp": stamp,
        "count": 1,
    }
