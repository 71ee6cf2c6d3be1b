"""Pins each branch to one commit: the first that a worker resolves is the one for all later pods."""

from collections.abc import Iterable

from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.decide.observed import Observed
from tokenyard_operator.decide.rollout import Rollout
from tokenyard_operator.render.adapters import adapter_key, adapters_of
from tokenyard_operator.render.config import Pins, commit_key

# Twice as many as a resource may list, so that an edit can be undone.
_ADAPTERS_REMEMBERED = 512


def pin_commits(resource: InferenceDeployment, pools: Iterable[Rollout], observed: Observed) -> Pins:
    pins = Pins.read(observed.config)
    views = (
        view for rollout in pools for each in rollout.updated(observed) for view in observed.routed(each)
    )
    if resource.spec.from_hub and (commit := next((view.commit for view in views if view.commit), None)):
        pins.models.setdefault(commit_key(resource.spec), commit)

    states = (state for pod in observed.pods for view in observed.views(pod) for state in view.adapters)
    resolved = {state.id: state.version for state in states if state.version}
    for adapter in adapters_of(resource.spec, pins.adapters):
        commit = adapter.commit or resolved.get(adapter.id)
        if commit and adapter.on_hub:
            key = adapter_key(adapter)
            pins.adapters[key] = pins.adapters.pop(key, commit)
    return Pins(pins.models, dict(list(pins.adapters.items())[-_ADAPTERS_REMEMBERED:]))
