"""Which template each role runs, so that a bad edit does not take down a working model.

`Surge` needs no help: a Deployment keeps old pods until new ones are ready. With `Replace` an old pod must
go first, so a new template has to pass a preflight, and is rolled back if its first pod fails. Every step is
a verdict on the revision, written before the Deployment is, so an operator that is killed carries on.
"""

from dataclasses import dataclass, replace

from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.decide.diagnosis import diagnose, eviction
from tokenyard_operator.decide.observed import Observed, Pod, condition, moment
from tokenyard_operator.decide.revisions import Revision, Verdict, inputs_of, same_api
from tokenyard_operator.decide.troubles import Cause, Trouble, refusal
from tokenyard_operator.render import pod_template
from tokenyard_operator.render.deployments import replaces
from tokenyard_operator.render.frontend import has_api_keys
from tokenyard_operator.render.merge import TemplateRefused
from tokenyard_operator.render.names import PREFLIGHT, Role
from tokenyard_operator.settings import Settings

# A replacement may lack room for this long: the old pod drains for up to 90 s, and the scheduler retries.
ROOM_PATIENCE = 120


@dataclass(frozen=True)
class Rollout:
    role: Role
    # Those still needed, the target included.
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

    @property
    def proven(self) -> bool:
        return not self.held and self.target is not None and self.target.verdict == Verdict.WORKING

    def updated(self, observed: Observed) -> list[Pod]:
        """The pods that run the current spec."""
        wanted = None if self.held or self.target is None else self.target.id
        return [pod for pod in observed.pods_of(self.role) if pod.alive and pod.revision == wanted]


def roll_out(
    resource: InferenceDeployment, role: Role, settings: Settings, observed: Observed, keep_api: bool = False
) -> Rollout:
    """With `keep_api`, a change to the model's API waits, because the workers still serve the old one."""
    pods = observed.pods_of(role)
    history = sorted(map(Revision.read, observed.find("ControllerRevision", role)), key=lambda r: r.number)
    history = [_note_success(revision, pods) for revision in history]
    latest = history[-1] if history else None

    target, blocker = _choose(resource, role, settings, observed, history)
    if target and latest and keep_api and not same_api(target.inputs, latest.inputs):
        target = None
    held = target is None
    if (target := target or latest) is None:
        return Rollout(role, [], None, None, held, blocker)
    if latest:
        target = replace(target, number=latest.number + (target.id != latest.id))

    others = [revision for revision in history if revision.id != target.id]
    fallback = next((r for r in reversed(others) if r.verdict == Verdict.WORKING), None)
    if target.verdict == Verdict.WORKING:
        fallback = None
    kept = [r for r in others if r is fallback or any(pod.revision == r.id for pod in pods)]
    trouble = _trouble(role, target, observed)
    running, can_roll_back = target, fallback is not None and replaces(resource, role)
    if fallback and can_roll_back:
        target, trouble = _judge(target, trouble, observed)
        running = target if target.verdict == Verdict.PASSED_PREFLIGHT else fallback
        if target.verdict == Verdict.ROLLED_BACK:
            trouble = _failed_return(role, fallback, observed) or trouble
    elif (
        trouble
        and trouble.reason == Cause.NO_GPU_FREE
        and any(p.ready and p.revision != target.id for p in pods)
    ):
        advice = f"The old pods go on serving. To update without a spare GPU, set {role}.rollout: Replace."
        trouble = replace(trouble, advice=advice)
    in_preflight = running is fallback and target.verdict == Verdict.UNTRIED and not held
    return Rollout(
        role, [*kept, target], target, running, held, blocker or trouble, in_preflight, can_roll_back
    )


def _note_success(revision: Revision, pods: list[Pod]) -> Revision:
    works = any(pod.ready and pod.revision == revision.id for pod in pods)
    return replace(revision, verdict=Verdict.WORKING, failure=None) if works else revision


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
    guarded = any(r.verdict == Verdict.WORKING and has_api_keys(r.template) for r in history[-1:])
    for need, trouble in observed.polled.secret_troubles.items():
        if need.blocks(role, guarded):
            return recorded, trouble
    try:
        template = pod_template(resource, role, settings, observed.polled.account_secrets.get(role, []))
    except TemplateRefused as error:
        return None, Trouble(Cause.POD_TEMPLATE_REFUSED, f"{role}.{error}")
    fresh = Revision.of(template, inputs)
    known = next((revision for revision in history if revision.id == fresh.id), None)
    if known and known.verdict != Verdict.ROLLED_BACK:
        return replace(known, inputs=inputs), None
    return fresh, None


def _is_loading(revision: Revision, role: Role, observed: Observed) -> bool:
    own = (pod for pod in observed.pods_of(role) if pod.alive and pod.revision == revision.id)
    return any(diagnose(pod, observed) is None for pod in own)


def _trouble(role: Role, target: Revision, observed: Observed) -> Trouble | None:
    pods = observed.pods_of(role)
    own = [pod for pod in pods if pod.revision == target.id]
    found = [diagnose(pod, observed) for pod in own]
    if target.verdict != Verdict.WORKING:
        found += map(eviction, own)
    for body in observed.find("Deployment", role):
        if failure := condition(body, "ReplicaFailure"):
            found.append(refusal("A pod", failure["message"], moment(failure.get("lastTransitionTime"))))
    making_room = any(pod.leaving for pod in pods)
    troubles = [t for t in found if t and not (making_room and t.short_since is not None)]
    return max(troubles, key=lambda trouble: trouble.stalls, default=None)


def _judge(target: Revision, trouble: Trouble | None, observed: Observed) -> tuple[Revision, Trouble | None]:
    """Takes a revision that has not worked yet one step through `Replace`."""
    if target.verdict == Verdict.UNTRIED:
        checks = [pod for pod in observed.pods_of(PREFLIGHT) if pod.revision == target.id]
        if any(pod.phase == "Succeeded" for pod in checks):
            return replace(target, verdict=Verdict.PASSED_PREFLIGHT), None
        failed = next(filter(None, (diagnose(pod, observed) for pod in checks)), None)
        return target, failed and replace(
            failed, fact=f"The preflight failed, so no pod was replaced. {failed.fact}"
        )
    if target.verdict == Verdict.PASSED_PREFLIGHT:
        if not trouble or not _is_final(trouble, observed):
            return target, None
        failure = Trouble(trouble.reason, f"The update was rolled back. {trouble.safe_fact}")
        target = replace(target, verdict=Verdict.ROLLED_BACK, failure=failure)
    return target, target.failure


def _is_final(trouble: Trouble, observed: Observed) -> bool:
    return trouble.stalls and observed.now >= (trouble.short_since or 0) + ROOM_PATIENCE


def _failed_return(role: Role, previous: Revision, observed: Observed) -> Trouble | None:
    trouble = _trouble(role, previous, observed)
    if not trouble or not _is_final(trouble, observed):
        return None
    return replace(
        trouble, fact=f"The update was rolled back, but the previous pods fail too. {trouble.fact}"
    )
