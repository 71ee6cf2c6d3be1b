"""How much work a worker is given at once, by all frontends together."""

from tokenyard_api.stubs.link_pb2 import WorkerState

# A few long prompts fill a prefill worker's steps. The rest wait in frontends, where they can be cancelled.
_PREFILLS_AT_ONCE = 8
_UNLIMITED = 2**30


def slots_of(state: WorkerState) -> int:
    """A quarter more than the engine runs at once, rounded up, so that it never waits for the next."""
    running = _PREFILLS_AT_ONCE if state.pool == "prefill" else state.max_running or _UNLIMITED
    return running + (running + 3) // 4
