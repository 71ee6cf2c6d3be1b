"""The loop: one task for each resource, which observes, plans, writes and reports.

It is level-triggered. A change in the store wakes it at once, and a timer wakes it to poll what cannot be
watched. If nothing that it knows has changed, it goes back to sleep without planning.
"""

import asyncio
import logging
import random
import time
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

from tokenyard_api.resource import KIND, InferenceDeployment, InvalidResource
from tokenyard_api.resource.status import Status
from tokenyard_operator import metrics
from tokenyard_operator.cluster.api import Api, ApiFailure
from tokenyard_operator.cluster.polling import Poller, workers_known
from tokenyard_operator.cluster.store import Key, Store
from tokenyard_operator.cluster.writer import NameTaken, Writer
from tokenyard_operator.decide.events import events_for
from tokenyard_operator.decide.migration import read_resource
from tokenyard_operator.decide.observed import Observed, Pod, Polled, Sizing, condition
from tokenyard_operator.decide.plan import Plan, plan
from tokenyard_operator.decide.scaling import Scaler
from tokenyard_operator.decide.status import assess, assess_invalid
from tokenyard_operator.decide.troubles import Cause, Trouble, refusal
from tokenyard_operator.link import RENEW
from tokenyard_operator.render.names import FRONTEND, Json, Role
from tokenyard_operator.settings import Settings

log = logging.getLogger(__name__)


class Pace(NamedTuple):
    """Seconds between any two polls, between polls of frontends and Events, and between full passes."""

    poll: float
    reports: float
    replan: float


SETTLED = Pace(poll=10, reports=60, replan=300)
AUTOSCALED = Pace(poll=2, reports=0, replan=300)
UNSETTLED = Pace(poll=2, reports=0, replan=30)
# For something outside our watches: a refusal to be lifted, or the time for a renewal's next step.
WAITING = Pace(poll=5, reports=0, replan=0)
# Changes come in bursts.
_DEBOUNCE = 0.2
_RETRY = 3
_PASSING_ERRORS = 2
# How often to look whether our own Secrets are still there.
_SECRETS_RECHECK = 240
CONCURRENT_PASSES = 32
_CREDENTIALS_SECONDS = 6
_RESOURCES_AT_FULL_PACE = 400


class Operator:
    def __init__(self, api: Api, poller: Poller, settings: Settings) -> None:
        self.api, self.poller, self.settings = api, poller, settings
        self.store = Store(self._changed)
        self.turn = asyncio.Semaphore(CONCURRENT_PASSES)
        self.started = asyncio.Event()
        self._loops: dict[Key, Loop] = {}

    @property
    def slowdown(self) -> float:
        """Past this many resources each is polled less often, so that polling as a whole costs no more."""
        return max(1, len(self._loops) / _RESOURCES_AT_FULL_PACE)

    async def start(self) -> None:
        """No loop runs until the store is full, or it would take running pods for missing ones."""
        await self.store.synchronize(self.api, self.settings.namespaces, fill=True)
        self.started.set()

    def _changed(self, key: Key) -> None:
        entry = self.store.group(key).get((KIND, key.name))
        meta = entry.body["metadata"] if entry else {}
        uid = None if "deletionTimestamp" in meta else meta.get("uid")
        if key in self._loops and self._loops[key].uid != uid:
            self._loops.pop(key).task.cancel()
        if uid and key not in self._loops:
            self._loops[key] = Loop(self, key, uid)
        if uid:
            self._loops[key].changed.set()


class Loop:
    def __init__(self, operator: Operator, key: Key, uid: str) -> None:
        self._operator, self._key, self.uid = operator, key, uid
        self._writer = Writer(operator.api, operator.store, key, uid)
        self._log = logging.LoggerAdapter(log, {"resource": "/".join(key)})
        self._resource: InferenceDeployment | None = None
        self._pace = UNSETTLED
        self._polled = Polled({}, {}, {}, {})
        self._scaler, self._sizes = Scaler(), dict[Role, Sizing]()
        self._shared_pull: Json | None = None
        # None while a renewal is under way.
        self._link_renewed_for: str | None = ""
        self._reports_due = self._credentials_due = self._replan_due = self._secrets_due = 0.0
        self._internal_errors = 0
        self.changed = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        await self._operator.started.wait()
        while True:
            slowdown = 1 if self._sizes else self._operator.slowdown
            due = asyncio.get_running_loop().time() + self._pace.poll * slowdown * random.uniform(0.9, 1.0)
            with suppress(TimeoutError):
                # On whole seconds: polls cost less together than each on a cold CPU.
                async with asyncio.timeout_at(round(due)):
                    await self.changed.wait()
                await asyncio.sleep(_DEBOUNCE * slowdown)
            try:
                await self._step()
                continue
            except ApiFailure as failure:
                metrics.FAILURES.labels("api").inc()
                self._log.warning("will try again: %s", failure)
            except Exception:
                metrics.FAILURES.labels("operator").inc()
                self._log.exception("will try again")
            await asyncio.sleep(_RETRY)
            self.changed.set()

    async def _step(self) -> None:
        changed = self.changed.is_set()
        self.changed.clear()
        body = self._body()
        if changed or self._resource is None:
            try:
                self._resource = read_resource(body)
            except InvalidResource as error:
                self._resource = None
                await self._report(body, assess_invalid(body, str(error), time.time()))
                return
        if await self._poll(self._resource, changed) or changed or time.monotonic() >= self._replan_due:
            async with self._operator.turn:
                with metrics.RECONCILES.time():
                    await self._reconcile()

    def _body(self) -> Json:
        return self._operator.store.group(self._key)[KIND, self._key.name].body

    def _pods(self) -> list[Pod]:
        group = self._operator.store.group(self._key)
        return [Pod(entry.body) for (kind, _), entry in sorted(group.items()) if kind == "Pod"]

    def _observe(self) -> Observed:
        owned = [
            entry.body for entry in self._operator.store.group(self._key).values() if entry.owner == self.uid
        ]
        return Observed(time.time(), self._polled, self._pods(), owned, self._sizes)

    async def _poll(self, resource: InferenceDeployment, changed: bool) -> bool:
        """Whether there is any news."""
        poller, before = self._operator.poller, self._polled
        reports, warnings, sizes = before.reports, before.warnings, self._sizes
        if changed or time.monotonic() >= self._reports_due:
            pods = self._pods()
            all_frontends = self._observe().pods_of(FRONTEND)
            frontends = [pod for pod in all_frontends if pod.ready]
            # One that is shutting down still has load, and may hold a request that must wake the pool.
            leaving = [pod for pod in all_frontends if pod.may_hold_requests and not pod.ready]
            answers = await poller.answers(frontends + leaving if self._sizes else frontends)
            reports = workers_known(frontends, answers, reports)
            self._sizes = self._scaler.size(resource, answers, self._observe())
            warnings = await poller.warnings(self._key.namespace, [p for p in pods if p.is_being_set_up])
            self._reports_due = time.monotonic() + self._pace.reports
        self._polled, shared_pull = before._replace(reports=reports, warnings=warnings), self._shared_pull
        if changed or before.secret_troubles or time.monotonic() >= self._credentials_due:
            self._polled = self._polled._replace(
                secret_troubles=await poller.secret_troubles(resource),
                account_secrets=await poller.account_secrets(resource),
                keys_version=await poller.keys_version(resource),
            )
            shared_pull = await poller.shared_pull_secret(resource)
            self._credentials_due = time.monotonic() + _CREDENTIALS_SECONDS * self._operator.slowdown
        rotated, self._shared_pull = shared_pull != self._shared_pull, shared_pull
        if rotated:
            self._secrets_due = 0
        return rotated or self._polled != before or self._sizes != sizes

    async def _reconcile(self) -> None:
        body = self._body()
        resource = read_resource(body)
        if self._resource is None or resource.metadata != self._resource.metadata:
            return  # It was edited during the poll, which has woken the loop again.
        wanted = plan(resource, self._operator.settings, self._observe())
        refused = None if resource.spec.paused else await self._write(resource, wanted)
        await self._report(body, assess(resource, wanted, self._observe(), refused))

        busy = any(
            condition(self._body(), kind).get("status") == "True" for kind in ("Reconciling", "Stalled")
        )
        at_rest = AUTOSCALED if self._sizes else SETTLED
        self._pace = WAITING if refused or self._link_renewed_for is None else UNSETTLED if busy else at_rest
        self._replan_due = time.monotonic() + self._pace.replan * self._operator.slowdown
        self._reports_due = min(self._reports_due, time.monotonic() + self._pace.reports)

    async def _write(self, resource: InferenceDeployment, wanted: Plan) -> Trouble | None:
        try:
            await self._keep_secrets(resource)
            await self._writer.annotate_pods(wanted.costs)
            refused = await self._writer.converge(wanted.objects, wanted.untouched)
            await self._writer.annotate_pods(wanted.nudges)
            self._internal_errors = 0
            return refused
        except NameTaken as taken:
            return Trouble(Cause.NAME_TAKEN, str(taken))
        except ApiFailure as failure:
            # An internal error may pass. One that stays, like a webhook that is down, belongs in the status.
            self._internal_errors += (internal := failure.status == HTTPStatus.INTERNAL_SERVER_ERROR)
            if failure.is_refusal or (internal and self._internal_errors > _PASSING_ERRORS):
                return refusal("A write", failure.message)
            raise

    async def _keep_secrets(self, resource: InferenceDeployment) -> None:
        asked = resource.metadata.annotations.get(RENEW, "")
        if time.monotonic() < self._secrets_due and asked == self._link_renewed_for:
            return
        self._link_renewed_for = asked if await self._writer.keep_link_secret(resource, time.time()) else None
        if self._shared_pull:
            await self._writer.copy_pull_secret(resource, self._shared_pull)
        if not self._operator.settings.pull_secret.shared_with(self._key.namespace):
            await self._writer.withdraw_pull_secret(resource)
        self._secrets_due = time.monotonic() + _SECRETS_RECHECK

    async def _report(self, body: Json, status: Status) -> None:
        document = status.model_dump(exclude_defaults=True)
        if document == body.get("status"):
            return
        # The Events first: after a crash between the two, they are better repeated than lost.
        for event in events_for(body, document, time.time()):
            self._log.info("%s: %s", event["reason"], event["message"])
            with suppress(ApiFailure):
                await self._operator.api.create(event)
        await self._writer.write_status(body, document)
