"""How busy the engine is, from the statistics that vLLM hands to its loggers after every step."""

from typing import Any

from tokenyard_worker.bridge.compat import names as vllm
from tokenyard_worker.server.engine import Load


class LoadMeter(vllm.StatLoggerBase):  # type: ignore[misc]
    def __init__(self) -> None:
        self._running: dict[int, int] = {}
        self._steps = 0

    def logger_for(self, config: Any, engine_index: int) -> "LoadMeter":
        """One meter serves all data-parallel ranks."""
        return self

    def record(
        self, scheduler_stats: Any, iteration_stats: Any, mm_cache_stats: Any = None, engine_idx: int = 0
    ) -> None:
        self._steps += 1
        if scheduler_stats is not None:
            self._running[engine_idx] = scheduler_stats.num_running_reqs

    def log_engine_initialized(self) -> None:
        pass

    def load(self, unfinished: int) -> Load:
        """The scheduler's count is as old as its last step. That of unfinished requests is exact."""
        running = min(sum(self._running.values()), unfinished)
        return Load(running, unfinished - running, self._steps)
