"""The status. All of it is written from here, and none of it is remembered except transition times."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self

import msgspec

from tokenyard_api import reports
from tokenyard_api.capabilities import CAPABILITIES
from tokenyard_api.failures import Reason
from tokenyard_api.options import FRONTEND_STATUS_PORT, HTTP_PORT
from tokenyard_api.resource import InferenceDeployment
from tokenyard_api.resource.status import Advertised, Condition, PoolStatus, Status
from tokenyard_operator.decide.diagnosis import progress
from tokenyard_operator.decide.observed import Observed, condition
from tokenyard_operator.decide.plan import Plan
from tokenyard_operator.decide.rollout import Rollout
from tokenyard_operator.decide.troubles import Cause, Trouble
from tokenyard_operator.render.names import FRONTEND, Json, roles, selector

_OF_CREDENTIALS = (Cause.SECRET_MISSING, Cause.REGISTRY_REFUSED, Reason.MODEL_GATED)
_SCALED_TO_ZERO = "ScaledToZero"


class Finding(NamedTuple):
    """A condition without its type."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    # False for what passes by itself.
    stalls: bool = False
    is_trouble: bool = False

    @classmethod
    def of(cls, trouble: Trouble) -> Self:
        return cls("False", str(trouble.reason), trouble.message, trouble.stalls, is_trouble=True)


def assess(resource: InferenceDeployment, plan: Plan, observed: Observed, refused: Trouble | None) -> Status:
    """`refused` is what kept the plan from being written."""
    pools = [plan.rollouts[name] for name in resource.spec.pools]
    parts = {
        "CredentialsReady": _credentials(plan, observed),
        "WorkersReady": _worst(_role(resource, rollout, observed) for rollout in pools),
        "FrontendReady": _role(resource, plan.rollouts[FRONTEND], observed),
        "CapabilitiesMet": _capabilities(resource, pools, observed),
    }
    overall = _worst([*([Finding.of(refused)] if refused else []), *parts.values()])
    if overall.status == "True":
        overall = Finding("True", "Serving", "The current spec is rolled out and serving.")
    if resource.spec.paused and not overall.stalls:
        overall = overall._replace(reason="Paused", message=f"spec.paused is set. {overall.message}")
    findings = _summary(overall) | {"Available": _available(resource, overall, observed)} | parts

    counts = [_count(resource, rollout, observed) for rollout in pools]
    serving = [view for pod in observed.pods for view in observed.routed(pod)]
    meta = resource.metadata
    return Status(
        observed_generation=meta.generation,
        conditions=_conditions(findings, meta.generation, resource.status, observed.now),
        url=f"http://{meta.name}.{meta.namespace}.svc:{HTTP_PORT}/v1",
        commit=plan.commit,
        engine_version=", ".join(sorted({view.engine_version for view in serving})) or None,
        capabilities=_common([view.capabilities for view in serving if view.capabilities]),
        pools=counts,
        replicas=sum(pod.alive for pod in observed.pods_of("workers")),
        ready_workers=f"{sum(c.ready for c in counts)}/{sum(c.desired for c in counts)}",
        selector=",".join(f"{key}={value}" for key, value in selector(resource, "workers").items()),
    )


def assess_invalid(body: Json, problem: str, now: float) -> Status:
    """For a resource that the API server took but this operator cannot read."""
    generation, findings = (
        body["metadata"]["generation"],
        _summary(Finding.of(Trouble(Cause.INVALID_SPEC, problem))),
    )
    conditions = _conditions(findings, generation, body.get("status", {}), now)
    return Status(observed_generation=generation, conditions=conditions)


def _worst(findings: Iterable[Finding]) -> Finding:
    return max(findings, key=lambda f: (f.stalls, f.is_trouble, f.status == "False", f.status == "Unknown"))


def _summary(overall: Finding) -> dict[str, Finding]:
    at_rest = overall.status == "True" or overall.stalls or overall.reason in ("Paused", _SCALED_TO_ZERO)
    brief = overall._replace(status="False", message="")
    return {
        "Ready": overall._replace(status="True" if overall.status == "True" else "False"),
        "Reconciling": brief if at_rest else overall._replace(status="True"),
        "Stalled": overall._replace(status="True") if overall.stalls else brief,
    }


def _available(resource: InferenceDeployment, overall: Finding, observed: Observed) -> Finding:
    serving = {pod.role for pod in observed.pods if pod.ready and observed.routed(pod)}
    if "workers" not in serving:
        return Finding("False", overall.reason, "No frontend has a worker to send requests to.")
    if absent := [pool for pool in resource.spec.pools if pool not in serving]:
        message = f"No pod of {' or '.join(absent)} is ready, so the workers do that work themselves."
        return Finding("True", "ServingAlone", message)
    return Finding("True", "Serving", "A frontend has a worker to send requests to.")


def _credentials(plan: Plan, observed: Observed) -> Finding:
    of_pods = (r.trouble for r in plan.rollouts.values() if r.trouble and r.trouble.reason in _OF_CREDENTIALS)
    if trouble := next(iter([*observed.polled.secret_troubles.values(), *of_pods]), None):
        return Finding.of(trouble)
    return Finding("True", "SecretsValid", "Every Secret that is named exists and is well formed.")


def _count(resource: InferenceDeployment, rollout: Rollout, observed: Observed) -> PoolStatus:
    return PoolStatus(
        name=rollout.role,
        desired=roles(resource.spec)[rollout.role].replicas,
        ready=sum(pod.ready for pod in observed.pods_of(rollout.role)),
        updated=len(rollout.updated(observed)),
    )


def _role(resource: InferenceDeployment, rollout: Rollout, observed: Observed) -> Finding:
    if rollout.trouble:
        return Finding.of(rollout.trouble)
    if rollout.in_preflight:
        return Finding("False", "Preflight", "A pod without a GPU is checking the change.")
    if rollout.held:
        return Finding("False", "RollingOut", "The frontends change once the new workers are ready.")
    count, updated = _count(resource, rollout, observed), rollout.updated(observed)
    if starting := next((pod for pod in updated if not pod.ready), None):
        return Finding("False", *progress(starting, observed))
    tally = f"{count.updated} of {count.desired} pods of {rollout.role} run the current spec."
    alive = sum(pod.alive for pod in observed.pods_of(rollout.role))
    if not (count.updated == alive == count.desired and _is_rolled_out(rollout, count.desired, observed)):
        return Finding("False", "RollingOut" if alive else "Starting", tally)
    if not count.desired:
        return Finding("False", _SCALED_TO_ZERO, f"{rollout.role}.replicas is 0.")
    if rollout.role != FRONTEND and not all(map(observed.routed_by_all, updated)):
        return Finding("False", "Connecting", "Not every frontend has connected to every worker yet.")
    if rollout.role == FRONTEND and (
        silent := [p.name for p in updated if p.name not in observed.polled.reports]
    ):
        return Finding(
            "False", "Connecting", f"Pod {silent[0]} has not answered on port {FRONTEND_STATUS_PORT}."
        )
    if faulty := [view for pod in updated for view in observed.views(pod) if view.transfer_fault]:
        fact = f"Pod {faulty[0].name}: {faulty[0].transfer_fault}"
        return Finding.of(Trouble(Cause.TRANSFER_FAULT, fact, stalls=False))
    return Finding("True", "PodsReady", tally)


def _is_rolled_out(rollout: Rollout, desired: int, observed: Observed) -> bool:
    """The Deployment also knows of a `kubectl rollout restart`, which changes no revision."""
    return any(
        status.get("observedGeneration") == body["metadata"]["generation"]
        and status.get("updatedReplicas", 0) == status.get("replicas", 0) == desired
        for body in observed.find("Deployment", rollout.role)
        if (status := body.get("status"))
    )


def _capabilities(resource: InferenceDeployment, pools: list[Rollout], observed: Observed) -> Finding:
    views = [view for rollout in pools for pod in rollout.updated(observed) for view in observed.routed(pod)]
    advertised = [(view, view.capabilities) for view in views if view.capabilities]
    if not advertised:
        return Finding("Unknown", "NoWorker", "No worker of the current spec has said what it can do.")
    for view, has in advertised:
        for lacking in (c for c in CAPABILITIES if not c.met(resource.spec, has)):
            asked, got = lacking.value(resource.spec), getattr(has, lacking.advertised_as) or "none"
            trouble = Trouble(
                Cause.CAPABILITY_MISSING, f"{lacking.field} is {asked}, but pod {view.name} has {got}"
            )
            # Who tokenizes is up to the frontends, which change after the workers.
            return Finding.of(replace(trouble, stalls=lacking.advertised_as != "tokenizer"))
    if why := next((view.tokenizer_fallback for view in views if view.tokenizer_fallback), None):
        return Finding("True", "TokenizerFallback", f"The engine tokenizes: {why}")
    return Finding("True", "Advertised", "The workers have everything that was asked for.")


def _common(advertised: list[reports.Capabilities]) -> Advertised | None:
    """What they all have."""
    if not advertised:
        return None
    first, *others = map(msgspec.structs.asdict, advertised)
    agreed = {k: v if all(other[k] == v for other in others) else type(v)() for k, v in first.items()}
    return Advertised.model_validate(agreed)


def _conditions(findings: dict[str, Finding], generation: int, previous: Json, now: float) -> list[Condition]:
    stamp = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    conditions = []
    for kind, finding in findings.items():
        old = condition({"status": previous}, kind)
        conditions.append(
            Condition(
                type=kind,
                status=finding.status,
                reason=finding.reason,
                message=finding.message,
                observed_generation=generation,
                last_transition_time=old["lastTransitionTime"]
                if old.get("status") == finding.status
                else stamp,
            )
        )
    return conditions
