"""What the workers say that they have, beside what the spec asks for: capabilities and adapters."""

from dataclasses import replace

import msgspec

from tokenyard_api import reports
from tokenyard_api.capabilities import CAPABILITIES
from tokenyard_api.resource import InferenceDeployment
from tokenyard_api.resource.status import AdapterStatus, Advertised
from tokenyard_operator.decide.findings import Finding
from tokenyard_operator.decide.observed import Observed, condition
from tokenyard_operator.decide.rollout import Rollout
from tokenyard_operator.decide.troubles import Cause, Trouble
from tokenyard_operator.render.adapters import adapters_of


def capabilities_met(resource: InferenceDeployment, pools: list[Rollout], observed: Observed) -> Finding:
    views = [view for rollout in pools for pod in rollout.updated(observed) for view in observed.routed(pod)]
    advertised = [(view, view.capabilities) for view in views if view.capabilities]
    before = condition({"status": resource.status}, "CapabilitiesMet")
    if not advertised and resource.spec.scales_to_zero and before and all(pool.proven for pool in pools):
        # What was found before the pods went still holds.
        lacks = before["status"] == "False"
        return Finding(before["status"], before["reason"], before["message"], lacks, lacks)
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


def common(advertised: list[reports.Capabilities]) -> Advertised | None:
    """What they all have."""
    if not advertised:
        return None
    first, *others = map(msgspec.structs.asdict, advertised)
    agreed = {k: v if all(other[k] == v for other in others) else type(v)() for k, v in first.items()}
    return Advertised.model_validate(agreed)


def _serving(observed: Observed) -> list[list[reports.WorkerReport]]:
    """For each ready pod that gets requests, the frontends' views of it."""
    return [views for pod in observed.pods if pod.ready and (views := observed.routed(pod))]


def adapter_states(resource: InferenceDeployment, observed: Observed) -> list[AdapterStatus]:
    pods = _serving(observed)
    states = []
    for adapter in adapters_of(resource.spec):
        # For each pod, what each frontend says.
        said = [[next((a for a in v.adapters if a.id == adapter.id), None) for v in views] for views in pods]
        error = next((a.error for pod in said for a in pod if a and a.error), None)
        loaded = sum(all(a and a.engine_name for a in pod) for pod in said)
        safe = error and Trouble(Cause.ADAPTER_FAILED, error).safe_fact[:300]
        states.append(AdapterStatus(name=adapter.name, loaded=loaded, error=safe))
    return states


def adapters_ready(states: list[AdapterStatus], observed: Observed) -> Finding:
    if failed := next((state for state in states if state.error), None):
        return Finding.of(Trouble(Cause.ADAPTER_FAILED, f"Adapter {failed.name}: {failed.error}"))
    serving = _serving(observed)
    if loading := next((state for state in states if state.loaded < len(serving)), None):
        tally = f"{loading.loaded} of {len(serving)} pods have the adapter {loading.name}."
        return Finding("False", "LoadingAdapters", tally)
    listed = {adapter.name for views in serving for view in views for adapter in view.adapters}
    if removed := listed - {state.name for state in states}:
        return Finding("False", "LoadingAdapters", f"A pod still has the adapter {min(removed)}.")
    return Finding("True", "AdaptersLoaded", "Every ready pod has every adapter.")
