"""Makes one resource's objects what the plan says, and writes nothing when they already are."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus

from tokenyard_api.resource import KIND, InferenceDeployment
from tokenyard_operator import link
from tokenyard_operator.cluster import drift
from tokenyard_operator.cluster.api import Api, ApiFailure
from tokenyard_operator.cluster.store import Entry, Key, Store, entry_of
from tokenyard_operator.decide.troubles import Trouble, refusal
from tokenyard_operator.render.names import Json, digest, link_secret_name, metadata, pull_secret_name


class NameTaken(Exception):
    """An object that is not ours has a name that we need."""


class Writer:
    def __init__(self, api: Api, store: Store, key: Key, uid: str) -> None:
        self._api, self._store, self._key, self._uid = api, store, key, uid
        # Of each object: what was last applied, and what the API server made of it. Comparing the plan
        # with the object itself would not do, because the API server rewrites values and adds defaults.
        self._applied: dict[tuple[str, str], tuple[str, str]] = {}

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

    async def keep_link_secret(self, resource: InferenceDeployment, now: float) -> bool:
        """Makes it if there is none, and takes a renewal a step further. False while one is under way."""
        secret = await self._fetch_own("Secret", link_secret_name(resource))
        if secret is None:
            secret = await self._api.create(link.link_secret(resource))
        elif changes := link.renewal_step(resource, secret, now):
            secret = await self._api.patch(secret, changes)
            note = {link.STEP: secret["metadata"]["annotations"][link.STEP]}
            await self.annotate_pods({n: note for kind, n in self._store.group(self._key) if kind == "Pod"})
        return link.is_renewed(resource, secret)

    async def copy_pull_secret(self, resource: InferenceDeployment, shared_pull: Json) -> None:
        name = pull_secret_name(resource)
        copy = await self._fetch_own("Secret", name)
        if copy is None or copy.get("data") != shared_pull["data"]:
            content = {"type": shared_pull["type"], "data": shared_pull["data"]}
            await self._api.apply(
                {"apiVersion": "v1", "kind": "Secret", "metadata": metadata(resource, name), **content}
            )

    async def withdraw_pull_secret(self, resource: InferenceDeployment) -> None:
        copy = await self._api.get("Secret", self._key.namespace, pull_secret_name(resource))
        if copy and entry_of("Secret", copy).owner == self._uid:
            await self._api.delete(copy)

    async def write_status(self, resource: Json, status: Json) -> None:
        meta = {field: resource["metadata"][field] for field in ("name", "namespace", "uid")}
        body = {"apiVersion": resource["apiVersion"], "kind": KIND, "metadata": meta, "status": status}
        written = await self._api.apply(body, "/status")
        # The reply may also be the first news of an edit.
        same = all(
            written["metadata"].get(f) == resource["metadata"].get(f) for f in ("generation", "annotations")
        )
        self._store.put(KIND, written, own_write=same)

    async def _ensure(self, body: Json) -> None:
        kind, name = slot = body["kind"], body["metadata"]["name"]
        live = self._store.group(self._key).get(slot)
        wanted = digest(body)
        if live and live.owner == self._uid and not live.edited:
            # A pod cannot be changed, and its name says what it holds.
            if kind == "Pod" or self._applied.get(slot) == (wanted, live.fingerprint):
                return
        elif (live := await self._reclaim(kind, name)) and kind == "Pod":
            return
        if live:
            body = body | {"metadata": body["metadata"] | {"uid": live.body["metadata"]["uid"]}}
        written = await (self._api.create(body) if kind == "Pod" else self._api.apply(body))
        self._applied[slot] = (wanted, drift.fingerprint(written))
        self._store.put(kind, written, own_write=True)

    async def _reclaim(self, kind: str, name: str) -> Entry | None:
        """The object, with any manual additions made ours to remove."""
        body = await self._fetch_own(kind, name)
        if body and kind != "Pod" and drift.was_edited(body):
            body = await self._api.patch(body, drift.reclaiming_patch(body))
        return entry_of(kind, body) if body else None

    async def _fetch_own(self, kind: str, name: str) -> Json | None:
        body = await self._api.get(kind, self._key.namespace, name)
        if body and entry_of(kind, body).owner != self._uid:
            raise NameTaken(f"{kind} {name} exists and belongs to something else")
        return body

    async def _prune(self, wanted: set[tuple[str, str]]) -> None:
        for slot, entry in list(self._store.group(self._key).items()):
            if (
                entry.owner == self._uid
                and slot not in wanted
                and "deletionTimestamp" not in entry.body["metadata"]
            ):
                await self._api.delete(entry.body)
                self._store.remove(slot[0], entry.body)
                self._applied.pop(slot, None)
