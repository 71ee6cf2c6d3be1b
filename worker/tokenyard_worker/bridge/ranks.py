"""Fits vLLM's kinds of parallelism to the pod's GPUs. Each rank takes one."""

import logging
from dataclasses import dataclass

from tokenyard_api.failures import EngineFailure, Reason

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """The sizes that the flags give."""

    tensor: int | None
    pipeline: int
    prefill_context: int
    data: int

    @property
    def _others(self) -> int:
        return self.pipeline * self.prefill_context * self.data

    def tensor_size(self, gpus: int) -> int:
        """Unless it is set, it takes the GPUs that the other kinds leave."""
        return self.tensor or max(1, gpus // self._others)

    def check(self, gpus: int, available: int) -> None:
        """`gpus` were asked for. Outside a pod, more may be available."""
        tensor = self.tensor_size(gpus)
        ranks = tensor * self._others
        if ranks > available:
            raise EngineFailure(
                Reason.BAD_ENGINE_FLAG,
                f"The flags need {ranks} GPUs (tensor {tensor} x pipeline {self.pipeline} x prefill context "
                f"{self.prefill_context} x data {self.data}), and gpus gives {gpus}.",
            )
        if ranks < gpus:
            log.warning("The flags leave GPUs idle", extra={"gpus": gpus, "used": ranks})
