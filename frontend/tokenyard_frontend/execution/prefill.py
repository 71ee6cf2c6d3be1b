"""Has a prefill worker work through a prompt, and sees to it that its blocks are read or released.

A prefill worker holds a prompt's blocks until a decoding worker has read them or says that it will not.
So a leg that has reached an engine is never aborted: it might finish first, and nobody would know which
blocks it holds. It runs to its end, and a request that no longer wants them sends a `Release`.
"""

import asyncio
from typing import Any

from grpc import StatusCode

from tokenyard_api.errors import WorkerError
from tokenyard_api.stubs.inference_pb2 import GenerateRequest
from tokenyard_api.stubs.link_pb2 import Start
from tokenyard_frontend import metrics
from tokenyard_frontend.execution.generate import Sequence
from tokenyard_frontend.execution.legs import Leg, OneToken, TokenLeg, can_help
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.pools.job import Job
from tokenyard_frontend.workers.worker import Worker

# Fewer tokens than this are quicker to compute than to fetch.
FEWEST_TOKENS = 256
FOR_REMOTE_DECODE = {"do_remote_decode": True}
# How the bridge and vllm-rs end a stream whose blocks did not arrive.
_LOST = (StatusCode.INTERNAL, StatusCode.CANCELLED)


def wanted(dispatcher: Dispatcher, job: Job, worker: Worker, tokens: int, possible: bool) -> bool:
    helpers = dispatcher.helpers["prefill"].ready
    if tokens < FEWEST_TOKENS:
        outcome = "short"
    elif not possible:
        outcome = "unsupported"
    elif tokens - job.cached_at(worker) < FEWEST_TOKENS:
        outcome = "cached"
    elif not any(job.fits(helper) and can_help(helper, worker) for helper in helpers):
        outcome = "unavailable"
    else:
        return True
    metrics.PREFILLS.labels(outcome).inc()
    return False


class Blocks:
    """What a prefill worker holds for one request. Exactly one of the methods ends that."""

    def __init__(self, dispatcher: Dispatcher, leg: Leg, params: Any) -> None:
        self._dispatcher, self._leg, self.params = dispatcher, leg, params

    def arrived(self) -> None:
        metrics.PREFILLS.labels("transferred").inc()
        self._leg.partner.pairing.arrived_from(self._leg.instance)

    def lost(self) -> None:
        self._leg.partner.pairing.lost_from(self._leg.instance)
        self.release("failed")

    def release(self, outcome: str = "abandoned") -> None:
        metrics.PREFILLS.labels(outcome).inc()
        source = self._leg.source
        if source and source.state.instance == self._leg.instance:
            self._dispatcher.submit(Release(self._dispatcher, source, self.params))


class Release(OneToken):
    """Makes any decoding worker tell the prefill worker that the blocks are not needed."""

    def __init__(self, dispatcher: Dispatcher, source: Worker, params: Any) -> None:
        request = GenerateRequest(
            request_id="release", token_ids={"ids": [0]}, kv={"kv_transfer_params": params}
        )
        # With nothing to read, vLLM only sends its notice. Zero would mean that the number is unknown.
        request.kv.kv_transfer_params["remote_num_tokens"] = -1
        super().__init__(dispatcher, source.state.fingerprint, Start(request=request))
        self.order = (-(2**31), self.order[1])
        self._format = source.state.capabilities.kv_transfer

    def fits(self, worker: Worker) -> bool:
        return super().fits(worker) and worker.state.capabilities.kv_transfer == self._format


async def prefill(dispatcher: Dispatcher, leg: Leg) -> Blocks | None:
    def release(task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and task.result():
            Blocks(dispatcher, leg, task.result()).release()

    task = asyncio.create_task(leg.transfer())
    try:
        if params := await asyncio.shield(task):
            return Blocks(dispatcher, leg, params)
    except asyncio.CancelledError:
        task.add_done_callback(release)
        if leg.source is None:
            dispatcher.helpers["prefill"].finish(leg)
            task.cancel()
        raise
    metrics.PREFILLS.labels("failed").inc()
    return None


class PrefilledSequence(Sequence):
    """A sequence whose prompt goes to the prefill pool, where that is worth it."""

    _leg: asyncio.Task[None] | None = None
    _blocks: Blocks | None = None

    def start(self, worker: Worker) -> None:
        plan = self.plan
        if worker.state.capabilities.kv_transfer and not self.tokens:
            # Only the engine that computes a prompt can score it.
            scored = plan.request.response.prompt_logprobs or b"prompt_logprobs" in plan.native_sampling
            if wanted(self.dispatcher, self, worker, self.prompt_length, possible=not scored):
                self._leg = asyncio.create_task(self._start_prefilled(worker))
                return
        super().start(worker)

    async def _start_prefilled(self, worker: Worker) -> None:
        own = self.plan.request
        request = GenerateRequest(
            request_id=own.request_id,
            priority=own.priority,
            kv={"cache_salt": own.kv.cache_salt, "kv_transfer_params": FOR_REMOTE_DECODE},
        )
        plan = Start(request=request, packed_prompt=self.plan.packed_prompt)
        leg = TokenLeg(self.dispatcher.helpers["prefill"], worker, self.fingerprint, plan)
        self._blocks = await prefill(self.dispatcher, leg)
        self._leg = None
        super().start(worker)

    def describe(self, start: Start) -> None:
        super().describe(start)
        if self._blocks:
            start.request.kv.kv_transfer_params.CopyFrom(self._blocks.params)

    def take_error(self, error: WorkerError) -> None:
        if self._blocks and self.worker and not self.tokens and error.code in _LOST:
            blocks, self._blocks = self._blocks, None
            super().start(self.worker)
            blocks.lost()
        else:
            super().take_error(error)

    def stop(self) -> None:
        super().stop()
        if self._leg:
            self._leg.cancel()
        if self._blocks:
            # The dispatcher is in the middle of moving this job, and cannot take another yet.
            asyncio.get_running_loop().call_soon(
                self._blocks.arrived if self.tokens else self._blocks.release
            )
        self._leg = self._blocks = None
