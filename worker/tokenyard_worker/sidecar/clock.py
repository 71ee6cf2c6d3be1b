"""A clock for judging others, which stands still while this process is itself stopped or starved."""

from time import monotonic

# Readings further apart than this mean that the process did not run.
_LONGEST_STEP = 1.5


class AwakeClock:
    """It must be read at least once a second."""

    def __init__(self) -> None:
        self._read_at = monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        now = monotonic()
        self._seconds += min(now - self._read_at, _LONGEST_STEP)
        self._read_at = now
        return self._seconds
