"""One generated sequence. It keeps its token ids, so any worker of its model can continue it."""

from abc import abstractmethod
from array import array

from grpc import StatusCode

from tokenyard_api import prefixes
from tokenyard_api.errors import WorkerError
from tokenyard_api.stubs.inference_pb2 import FinishInfo
from tokenyard_api.stubs.link_pb2 import Output, Start
from tokenyard_frontend.models.model import adapter_id
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.pools.job import Job
from tokenyard_frontend.pools.prefix_index import Hit
from tokenyard_frontend.workers.link import Link
from tokenyard_frontend.workers.worker import Worker


class Sequence(Job):
    def __init__(self, dispatcher: Dispatcher, fingerprint: str, plan: Start, sibling: int) -> None:
        """The `n` choices of a prompt share one `plan`, and differ only in their seeds."""
        super().__init__(fingerprint, plan.request.priority)
        self.dispatcher, self.plan, self._sibling = dispatcher, plan, sibling
        self.size = plan.ByteSize()
        self.prompt_length = len(plan.packed_prompt) // prefixes.TOKEN_BYTES
        if not plan.final_only or plan.request.stopping.max_new_tokens == 1:
            self.tracked_prompt = self.prompt_length
        self.tokens = array("I")
        self.cached_tokens = 0
        # When its last token came. The link keeps it.
        self.heard = -1.0
        self._place: tuple[Link, int] | None = None
        self._tokens_at_start = 0

    @abstractmethod
    def take_token(self, token: int) -> None:
        """A token that does not end the sequence. It is already in `tokens`."""

    @abstractmethod
    def take_output(self, output: Output) -> None:
        """Anything else. Its tokens are already in `tokens`."""

    @property
    def can_move(self) -> bool:
        return True

    def hits(self, workers: list[Worker]) -> list[Hit]:
        if not self.dispatcher.caches:
            return []
        root = prefixes.root(self.plan.request.kv.cache_salt, adapter_id(self.fingerprint))
        return self.dispatcher.caches.hits(prefixes.keys(self.plan.packed_prompt, root))

    def start(self, worker: Worker) -> None:
        assert worker.link
        self._tokens_at_start = len(self.tokens)
        self._place = worker.link, worker.link.open(self)

    def stop(self) -> None:
        if self._place:
            link, stream = self._place
            link.close(stream)
            self._place = None
        if len(self.tokens) > self._tokens_at_start:
            self.failures = 0

    def describe(self, start: Start) -> None:
        start.CopyFrom(self.plan)
        start.request.lora_name = self.engine_adapter
        sampling = start.request.sampling
        if self._sibling and sampling.HasField("seed"):
            sampling.seed = (sampling.seed + self._sibling + 2**63) % 2**64 - 2**63
        if self.tokens:
            start.sent.extend(self.tokens)
            start.request.response.ClearField("prompt_logprobs")
            start.request.response.ClearField("prompt_candidates")

    def count_cached(self, tokens: int) -> None:
        """After a failover, the engine counts earlier output as cached too."""
        self.cached_tokens = min(tokens, self.prompt_length)

    def receive(self, output: Output) -> None:
        produced = output.response.outputs
        if produced.finish_info.finish_reason == FinishInfo.ABORTED:
            self.take_error(WorkerError(StatusCode.CANCELLED, "The engine aborted the request."))
            return
        self.tokens.extend(produced.token_ids)
        self.take_output(output)

    def take_error(self, error: WorkerError) -> None:
        self.dispatcher.retry(self, error)
