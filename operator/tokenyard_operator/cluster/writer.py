"""Makes one resource's objects what the plan says, and writes nothing when they already are."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

from tokenyard_api.resource import KIND
from tokenyard_operator.cluster import drift
from tokenyard_operator.cluster.api import Api, ApiFailure
from tokenyard_operator.cluster.store import Key, Store, entry_of
from tokenyard_operator.decide.troubles import Trouble, refusal
from tokenyard_operator.render.names import OWNER, Json, digest

_FIELDS_NAMED = 8


class NameTaken(Exception):
    """An object that is not ours has a name that we need."""


class _Applied(NamedTuple):
    """Comparing the plan with the object would not do: the API server rewrites values and adds defaults."""

    # The digest of what was sent, and the fingerprint of what came back.
    body: str
    fingerprint: str


class Writer:
    def __init__(
        self, api: Api, store: Store, key: Key, uid: str, on_undo: Callable[[str], Awaitable[None]]
    ) -> None:
        self._on_undo = on_undo
        self._api, self._store, self._key, self._uid = api, store, key, uid
        self._applied: dict[tuple[str, str], _Applied] = {}

    async def converge(self, objects: Sequence[Json], untouched: Sequence[str]) -> Trouble | None:
        """In order. The first refusal is returned, and only a NetworkPolicy's holds up other objects."""
        refusals = []
        for body in objects:
            try:
                await self._ensure(body)
            except ApiFailure as failure:
                if not failure.is_refusal:
                    raise
                refusals.append(refusal(f"{body['kind']} {body['metadata']['name']}", failure.message))
                if body["kind"] == "NetworkPolicy":
                    # Pods and Services would be open to those whom it is to keep out.
                    return refusals[-1]
        wanted = {(body["kind"], body["metadata"]["name"]) for body in objects}
        await self._prune(wanted | {("Deployment", name) for name in untouched})
        return next(iter(refusals), None)

    async def annotate_pods(self, notes: Mapping[str, Mapping[str, str]]) -> None:
        for name, wanted in notes.items():
            pod = self._store.group(self._key).get(("Pod", name))
            if pod and not wanted.items() <= pod.body["metadata"].get("annotations", {}).items():
                try:
                    written = await self._api.patch(pod.body, {"metadata": {"annotations": dict(wanted)}})
                except ApiFailure as failure:
                    if failure.status != HTTPStatus.NOT_FOUND:
                        raise
                else:
                    # A deletion that the watch has told of meanwhile must not be undone.
                    if ("Pod", name) in self._store.group(self._key):
                        self._store.put("Pod", written)

    async def annotate_all_pods(self, notes: Mapping[str, str]) -> None:
        await self.annotate_pods(
            {name: notes for kind, name in self._store.group(self._key) if kind == "Pod"}
        )

    async def write_status(self, resource: Json, status: Json) -> None:
        meta = {field: resource["metadata"][field] for field in ("name", "namespace", "uid")}
        body = {"apiVersion": resource["apiVersion"], "kind": KIND, "metadata": meta, "status": status}
        written = await self._api.apply(body, "/status")
        # The reply may also be the first news of an edit.
        same = all(
            written["metadata"].get(f) == resource["metadata"].get(f)
            for f in ("generation", "labels", "annotations")
        )
        self._store.put(KIND, written, own_write=same)

    async def fetch_own(self, kind: str, name: str) -> Json | None:
        """Raises `NameTaken`."""
        body = await self._api.get(kind, self._key.namespace, name)
        if body is None:
            return None
        entry = entry_of(kind, body)
        of_another = entry.is_orphan and body["metadata"]["labels"][OWNER] != self._key.name
        if of_another or not entry.belongs_to(self._uid):
            raise NameTaken(f"{kind} {name} exists and belongs to something else")
        return body

    async def _ensure(self, body: Json) -> None:
        kind, name = slot = body["kind"], body["metadata"]["name"]
        known, wanted = self._store.group(self._key).get(slot), digest(body)
        if kind == "Pod":
            # A pod cannot be changed, and its name says what it holds.
            if not (known and known.belongs_to(self._uid)) and not await self.fetch_own(kind, name):
                self._store.put(kind, await self._api.create(body), own_write=True)
            return

        applied = self._applied.get(slot)
        as_we_left_it = bool(known and known.owner == self._uid and not known.edited)
        if known and applied and known.fingerprint != applied.fingerprint:
            as_we_left_it = False
        if as_we_left_it and applied and applied.body == wanted:
            return
        found = None if as_we_left_it else await self._reclaim(kind, name)
        if live := known.body if known and as_we_left_it else found:
            body = body | {"metadata": body["metadata"] | {"uid": live["metadata"]["uid"]}}
        written = await self._api.apply(body)
        self._applied[slot] = _Applied(wanted, drift.fingerprint(written))
        self._store.put(kind, written, own_write=True)

        # With a new plan, or after a restart, a difference may also be our own.
        same_plan = applied is not None and applied.body == wanted
        if found and (same_plan or drift.was_edited(found)) and entry_of(kind, found).owner:
            if fields := drift.changed_fields(found, written):
                await self._on_undo(f"{', '.join(fields[:_FIELDS_NAMED])} of {kind} {name}")
        elif same_plan and not found:
            await self._on_undo(f"the deletion of {kind} {name}")

    async def _reclaim(self, kind: str, name: str) -> Json | None:
        """The object as it was found. Manual additions are made ours to remove."""
        body = await self.fetch_own(kind, name)
        if body and ((orphan := entry_of(kind, body).is_orphan) or drift.was_edited(body)):
            await self._api.patch(body, drift.reclaiming_patch(body, from_everyone=orphan))
        return body

    async def _prune(self, wanted: set[tuple[str, str]]) -> None:
        for slot, entry in list(self._store.group(self._key).items()):
            if (
                slot[0] != KIND
                and entry.belongs_to(self._uid)
                and slot not in wanted
                and "deletionTimestamp" not in entry.body["metadata"]
            ):
                await self._api.delete(entry.body)
                self._store.remove(slot[0], entry.body)
                self._applied.pop(slot, None)
