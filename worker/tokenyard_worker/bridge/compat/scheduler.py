"""Schedulers that take up another worker's stream. They run in vLLM's engine core.

The tokens that were already sent become the request's own output, as if it had been preempted here. So
penalties, limits, the seed and the grammar all go on where they were, for the price of one prefill.
"""

from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from tokenyard_api.forwarding import SENT_KEY

COMPILING = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


class ResumingScheduler(Scheduler):  # type: ignore[misc]
    def add_request(self, request: Request) -> None:
        if request.sampling_params and (sent := (request.sampling_params.extra_args or {}).get(SENT_KEY)):
            request.append_output_token_ids(sent)
        super().add_request(request)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        was_compiling = request.status == COMPILING
        ready: bool = super()._handle_blocked_waiting_request(request)
        if not (was_compiling and ready and request.output_token_ids):
            return ready
        if self.structured_output_manager.accept_tokens(request, list(request.output_token_ids)):
            return True
        request.status = COMPILING
        error = RequestError(code="validation_error", message="The sent tokens do not fit the grammar.")
        self.grammar_compile_error_reqs[request.request_id] = error
        return False


class AsyncResumingScheduler(ResumingScheduler, AsyncScheduler):  # type: ignore[misc]
    """For engines that schedule a step while the last one runs, as GPUs do."""
