"""Which template each role runs, so that a bad edit does not take down a working model.

`Surge` needs no help: a Deployment keeps old pods until new ones are ready. With `Replace` an old pod must
go first, so a new template has to pass a preflight, and is rolled back if its first pod fails. Every step is
a verdict on the revision, written before the Deployment is, so an operator that is killed carries on.

Frontends that allow more than the spec does are replaced first, whatever holds up the rest of the edit.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.decide.diagnosis import diagnose, eviction, rejection
from tokenyard_operator.decide.observed import Observed, Pod, condition, moment
from tokenyard_operator.decide.revisions import REFRESH, Revision, Verdict, api_only, inputs_of, same_api
from tokenyard_operator.decide.troubles import Cause, Trouble, refusal
from tokenyard_operator.render import pod_template
from tokenyard_operator.render.deployments import replaces
from tokenyard_operator.render.frontend import key_secret
from tokenyard_operator.render.merge import TemplateRefused, merge
from tokenyard_operator.render.names import FRONTEND, PREFLIGHT, Json, Role
from tokenyard_operator.render.restrictions import restricted, same_callers
from tokenyard_operator.render.worker import ENGINE
from tokenyard_operator.settings import Settings

# Seconds for which a replacement may lack room after the old pod's grace period: the scheduler retries.
_SCHEDULER_PATIENCE = 30
_REVISIONS_KEPT = 10


class WorkersApi(Enum):
    """How far the workers have followed an edit of the model, its name, its task or its capabilities."""

    OLD = auto()
    BOTH = auto()
    NEW = auto()


@dataclass(frozen=True)
class Rollout:
    role: Role
    # Those to keep, the target included.
    revisions: list[Revision]
    # What the spec asks for. If that is `held`, what it asked for before.
    target: Revision | None
    # What the Deployment is given.
    running: Revision | None
    held: bool
    trouble: Trouble | None
    in_preflight: bool = False
    # Whether `Replace` has a working revision to go back to.
    can_roll_back: bool = False
    # Whether frontends that allow more than the spec does are being replaced.
    restricting: bool = False

    @property
    def proven(self) -> bool:
        return not self.held and self.target is not None and self.target.verdict == Verdict.WORKING

    def has_old_api(self, observed: Observed) -> bool:
        """Whether a pod that serves another model, or the same one differently, is still there."""
        inputs = self.target.inputs if self.target else ""
        old = {revision.id for revision in self.revisions if not same_api(revision.inputs, inputs)}
        return any(pod.alive and pod.revision in old for pod in observed.pods_of(self.role))

    def updated(self, observed: Observed) -> list[Pod]:
        """The pods that run the current spec."""
        wanted = None if self.held or self.target is None else self.target.id
        return [pod for pod in observed.pods_of(self.role) if pod.alive and pod.revision == wanted]


def roll_out(
    resource: InferenceDeployment,
    role: Role,
    settings: Settings,
    observed: Observed,
    workers: WorkersApi = WorkersApi.NEW,
) -> Rollout:
    pods = observed.pods_of(role)
    stored = sorted(map(Revision.read, observed.find("ControllerRevision", role)), key=lambda r: r.number)
    stored = [_note_success(revision, pods) for revision in stored]
    history = [revision for revision in stored if revision.verdict != Verdict.RETIRED]
    latest = history[-1] if history else None

    target, blocker = _choose(resource, role, settings, observed, history)
    if target and latest and _waits_for(workers, target, latest):
        target = None
    stricter = _restrict(resource, settings, observed, history) if role == FRONTEND else None
    held = target is None or (stricter is not None and stricter.id != target.id)
    if held:
        target = stricter or latest
    if target is None:
        return Rollout(role, [], None, None, held, blocker)
    if latest:
        target = replace(target, number=latest.number + (target.id != latest.id))

    others = [revision for revision in stored if revision.id != target.id]
    fallback = next((r for r in reversed(others) if r.verdict == Verdict.WORKING), None)
    if target.verdict == Verdict.WORKING:
        fallback = None
    trouble = _trouble(role, target, observed)
    running, can_roll_back = target, fallback is not None and replaces(resource, role)
    if fallback and can_roll_back:
        target, trouble = _judge(target, trouble, fallback, observed)
        running = target if target.verdict == Verdict.PASSED_PREFLIGHT else fallback
        if target.verdict == Verdict.ROLLED_BACK:
            trouble = _failed_return(role, fallback, observed) or trouble
    elif trouble and trouble.reason == Cause.NO_GPU_FREE and _has_old_pods(target, pods):
        advice = f"The old pods go on serving. To update without a spare GPU, set {role}.rollout: Replace."
        trouble = replace(trouble, advice=advice)
    return Rollout(
        role,
        revisions=[*_keep(others, fallback, pods), target],
        target=target,
        running=running,
        held=held,
        trouble=trouble if stricter else blocker or trouble,
        in_preflight=running is fallback and target.verdict == Verdict.UNTRIED and not held,
        can_roll_back=can_roll_back,
        restricting=stricter is not None,
    )


def _waits_for(workers: WorkersApi, target: Revision, latest: Revision) -> bool:
    """Frontends follow the first new worker. If they would let more callers in, they wait for the last."""
    if workers == WorkersApi.NEW or same_api(target.inputs, latest.inputs):
        return False
    return workers == WorkersApi.OLD or not same_callers(target.template, latest.template)


def _note_success(revision: Revision, pods: list[Pod]) -> Revision:
    works = any(pod.ready and pod.revision == revision.id for pod in pods)
    return replace(revision, verdict=Verdict.WORKING, failure=None) if works else revision


def _has_old_pods(target: Revision, pods: list[Pod]) -> bool:
    return any(pod.ready and pod.revision != target.id for pod in pods)


def _keep(others: list[Revision], fallback: Revision | None, pods: list[Pod]) -> list[Revision]:
    """Those that are in use, and as retired ones the latest of the rest."""
    kept = []
    for age, revision in enumerate(reversed(others), 1):
        if revision is fallback or any(pod.revision == revision.id for pod in pods):
            kept.append(revision)
        elif age < _REVISIONS_KEPT:
            kept.append(replace(revision, verdict=Verdict.RETIRED, failure=None))
    return kept[::-1]


def _choose(
    resource: InferenceDeployment, role: Role, settings: Settings, observed: Observed, history: list[Revision]
) -> tuple[Revision | None, Trouble | None]:
    """The revision that the spec asks for, or why there can be none."""
    inputs = inputs_of(resource, role)
    recorded = next((r for r in reversed(history) if r.inputs == inputs), None)
    # One that is still failing is rendered again: it has nothing to lose, and new settings may be its cure.
    settled = (Verdict.WORKING, Verdict.ROLLED_BACK)
    if recorded and (recorded.verdict in settled or _is_loading(recorded, role, observed)):
        return recorded, None
    guarded = any(r.verdict == Verdict.WORKING and key_secret(r.template) for r in history[-1:])
    for need, trouble in observed.polled.secret_troubles.items():
        if need.blocks(role, guarded, trouble):
            return recorded, trouble
    try:
        template = pod_template(resource, role, settings, observed.polled.account_secrets.get(role, []))
    except TemplateRefused as error:
        return None, Trouble(Cause.POD_TEMPLATE_REFUSED, f"{role}.{error}")
    fresh = Revision.of(_with_restart(template, resource, role, observed, history), inputs)
    known = next((revision for revision in history if revision.id == fresh.id), None)
    if known and known.verdict != Verdict.ROLLED_BACK:
        return replace(known, inputs=inputs), None
    return fresh, None


def _with_restart(
    template: Json, resource: InferenceDeployment, role: Role, observed: Observed, history: list[Revision]
) -> Json:
    """A refresh changes the template of workers that differ, so that they all load their files again."""
    if observed.differing(role):
        restart = resource.metadata.annotations.get(REFRESH)
    else:
        restart = history[-1].template["metadata"].get("annotations", {}).get(REFRESH) if history else None
    return merge(template, {"metadata": {"annotations": {REFRESH: restart}}})


def _restrict(
    resource: InferenceDeployment, settings: Settings, observed: Observed, history: list[Revision]
) -> Revision | None:
    """The revision to run first, for as long as any frontend allows more than the spec does."""
    # A mistyped name of the Secret must not lock out those who have the present keys.
    troubles = observed.polled.secret_troubles.items()
    new_keys = not any(
        need.use == "apiKeys" and need.blocks(FRONTEND, True, trouble) for need, trouble in troubles
    )
    alive = {pod.revision for pod in observed.pods_of(FRONTEND) if pod.alive}
    running = [revision for revision in history if revision.id in alive or revision is history[-1]]
    # What was rendered from this very spec cannot be improved on, even if `podTemplate` has loosened it.
    earlier = (revision for revision in running if revision.inputs != inputs_of(resource, FRONTEND))
    if not any(restricted(revision.template, resource, settings, new_keys) for revision in earlier):
        return None
    base = next((r for r in reversed(running) if r.verdict == Verdict.WORKING), running[-1])
    template = restricted(base.template, resource, settings, new_keys)
    if template is None:
        return base
    fresh = Revision.of(template, api_only(base.inputs))
    return next((revision for revision in history if revision.id == fresh.id), fresh)


def _is_loading(revision: Revision, role: Role, observed: Observed) -> bool:
    own = (pod for pod in observed.pods_of(role) if pod.alive and pod.revision == revision.id)
    return any(diagnose(pod, observed) is None for pod in own)


def _trouble(role: Role, target: Revision, observed: Observed) -> Trouble | None:
    pods = observed.pods_of(role)
    own = [pod for pod in pods if pod.revision == target.id]
    found = [diagnose(pod, observed) for pod in own]
    if target.verdict != Verdict.WORKING:
        found += map(eviction, own)
    accepted = sum(pod.alive and (pod.ready or bool(pod.containers)) for pod in own)
    for body in observed.find("Deployment", role):
        if accepted < body["spec"]["replicas"]:
            found += (rejection(pod, observed.now) for pod in own)
        if failure := condition(body, "ReplicaFailure"):
            found.append(refusal("A pod", failure["message"], moment(failure.get("lastTransitionTime"))))
    making_room = any(pod.leaving for pod in pods)
    troubles = [t for t in found if t and not (making_room and t.short_since is not None)]
    return max(troubles, key=lambda trouble: trouble.stalls, default=None)


def _judge(
    target: Revision, trouble: Trouble | None, previous: Revision, observed: Observed
) -> tuple[Revision, Trouble | None]:
    """Takes a revision that has not worked yet one step through `Replace`."""
    if target.verdict == Verdict.UNTRIED:
        checks = [pod for pod in observed.pods_of(PREFLIGHT) if pod.revision == target.id]
        if any(map(_has_passed, checks)):
            return replace(target, verdict=Verdict.PASSED_PREFLIGHT), None
        failed = next(filter(None, (diagnose(pod, observed) for pod in checks)), None)
        return target, failed and replace(
            failed, fact=f"The preflight failed, so no pod was replaced. {failed.fact}"
        )
    if target.verdict == Verdict.PASSED_PREFLIGHT:
        if not trouble or not _is_final(trouble, previous, observed):
            return target, None
        failure = Trouble(trouble.reason, f"The update was rolled back. {trouble.safe_fact}")
        target = replace(target, verdict=Verdict.ROLLED_BACK, failure=failure)
    return target, target.failure


def _has_passed(preflight: Pod) -> bool:
    """A container that a service mesh has added may keep the pod running for ever."""
    ends = (
        each.get("state", {}).get("terminated") for each in preflight.containers if each["name"] == ENGINE
    )
    return preflight.phase == "Succeeded" or any(end and end["exitCode"] == 0 for end in ends)


def _is_final(trouble: Trouble, previous: Revision, observed: Observed) -> bool:
    patience: int = previous.template["spec"].get("terminationGracePeriodSeconds", 30) + _SCHEDULER_PATIENCE
    return trouble.stalls and observed.now >= (trouble.short_since + patience if trouble.short_since else 0)


def _failed_return(role: Role, previous: Revision, observed: Observed) -> Trouble | None:
    trouble = _trouble(role, previous, observed)
    if not trouble or not _is_final(trouble, previous, observed):
        return None
    return replace(
        trouble, fact=f"The update was rolled back, but the previous pods fail too. {trouble.fact}"
    )
