"""A leg is a one-token request to an encoder or a prefill worker, for the sake of its transfer parameters."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from collections.abc import Sequence as Items
from typing import Any

import msgspec

from tokenyard_api.errors import ApiError
from tokenyard_api.stubs.link_pb2 import HttpRequest, Output, Start
from tokenyard_frontend.execution.forward import Exchange
from tokenyard_frontend.execution.generate import Sequence
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.pools.job import Job
from tokenyard_frontend.workers.worker import Worker


def _format(worker: Worker, pool: str) -> str:
    has = worker.state.capabilities
    return has.kv_transfer if pool == "prefill" else has.encoder_transfer


def _compatible(helper: Worker, worker: Worker) -> bool:
    pool = helper.state.pool
    same_model = helper.state.fingerprint == worker.state.fingerprint
    return same_model and _format(helper, pool) == _format(worker, pool) != ""


def can_help(helper: Worker, worker: Worker) -> bool:
    return _compatible(helper, worker) and not worker.pairing.shuns(helper.state.instance)


def transfer_fault(helper: Worker, workers: Items[Worker]) -> str:
    """Why work is kept from a ready encoder or prefill worker."""
    if workers and not any(_compatible(helper, worker) for worker in workers):
        own, other = (_format(w, helper.state.pool) or "no connector" for w in (helper, workers[0]))
        if own == other == "no connector":
            return "Neither its engine nor those of the workers have a connector"
        detail = "model or context length" if own == other else f"engine: it has {own}, and they have {other}"
        return f"It differs from the workers in its {detail}"
    failing = [worker.state.name for worker in workers if worker.pairing.failing(helper.state.instance)]
    return f"Its transfers to {', '.join(failing[:3])} keep failing" if failing else ""


class Leg(Job):
    """It is tried once, because its partner can do without it."""

    # The worker that it is for.
    partner: Worker
    # The worker that ran it.
    source: Worker | None = None

    @abstractmethod
    async def transfer(self) -> Any:
        """Runs it. The result is empty if it failed."""

    @property
    def can_move(self) -> bool:
        return False

    def fits(self, worker: Worker) -> bool:
        return super().fits(worker) and can_help(worker, self.partner)

    def start(self, worker: Worker) -> None:
        self.source = worker
        super().start(worker)  # type: ignore[safe-super]


class OneToken(Sequence):
    """Only its end matters."""

    def __init__(self, dispatcher: Dispatcher, fingerprint: str, plan: Start) -> None:
        plan.final_only, plan.request.stopping.max_new_tokens = True, 1
        super().__init__(dispatcher, fingerprint, plan, sibling=0)
        self._ended = asyncio.Event()
        self._last = Output()

    @property
    def replied(self) -> bool:
        return False

    def take_token(self, token: int) -> None:
        """With `final_only`, none comes this way."""

    def take_output(self, output: Output) -> None:
        self._last = output
        self.dispatcher.finish(self)
        self._ended.set()

    def fail(self, error: ApiError) -> None:
        self._ended.set()


class TokenLeg(Leg, OneToken):
    def __init__(self, pool: Dispatcher, partner: Worker, fingerprint: str, plan: Start) -> None:
        OneToken.__init__(self, pool, fingerprint, plan)
        self.partner = partner

    async def transfer(self) -> Any:
        self.dispatcher.submit(self)
        await self._ended.wait()
        # Both engine servers turn a Struct's whole numbers back into integers.
        return self._last.response.outputs.finish_info.kv_transfer_params


class HttpLeg(Leg, Exchange):
    def __init__(
        self,
        pool: Dispatcher,
        partner: Worker,
        fingerprint: str,
        priority: int,
        request: Callable[[str], HttpRequest],
    ) -> None:
        """`request` is given the engine's name for the adapter, once there is an engine."""
        Exchange.__init__(self, pool, fingerprint, priority, HttpRequest())
        self.partner, self._make_request = partner, request

    def start(self, worker: Worker) -> None:
        self._request = self._make_request(self.engine_adapter)
        if (priority := self.order[0]) and worker.state.capabilities.priority:
            self._request.headers["x-vllm-priority"] = str(priority)
        super().start(worker)

    async def transfer(self) -> Any:
        try:
            reply = msgspec.json.decode(b"".join([part.body async for part in self.replies()]))
        except (ApiError, msgspec.DecodeError):
            return None
        return reply.get("kv_transfer_params") or reply.get("ec_transfer_params")
