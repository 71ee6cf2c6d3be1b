"""A generated reply, streamed or whole. Each route gives it its own form."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, ClassVar

import msgspec

from tokenyard_api.connections import MAX_MESSAGE_BYTES
from tokenyard_api.errors import ApiError
from tokenyard_api.stubs.link_pb2 import Start
from tokenyard_frontend.dialects.choice import Choice, Piece
from tokenyard_frontend.dialects.prompts import Prompt
from tokenyard_frontend.dialects.replies import DONE, Body, Events, event
from tokenyard_frontend.dialects.requests import GenerationRequest, StreamOptions
from tokenyard_frontend.execution.generate import Generation, Template
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.models.text import TextStream
from tokenyard_frontend.request import Request

Json = dict[str, Any]

# Stands for a token's text while a chunk's frame is made.
_HOLE = "\0text\0"
# A reply with logprobs for more tokens is written in a thread, while the other streams flow.
_INLINE_POSITIONS = 128


class GeneratedReply(ABC):
    """One piece of work for each choice."""

    id_prefix: ClassVar[str]

    def __init__(self, given: Request, events: Events, model: Model, request: GenerationRequest) -> None:
        """`request` is the body of `given`, validated."""
        self.model = model
        self.events = events
        self._given = given
        self._request = request
        if given.body.get("stream_options") and not request.stream:
            raise ApiError(400, "`stream_options` needs `stream`.", "stream_options")
        options, forced = request.stream_options or StreamOptions(), model.settings.enable_force_include_usage
        self._final_usage = forced or options.include_usage
        self._running_usage = forced or (options.include_usage and options.continuous_usage_stats)
        self.id = self.id_prefix + (given.id if given.named else request.request_id or given.id)
        self.created = int(time.time())
        self.choices: list[Choice] = []
        self.work: list[Generation] = []
        self._opened = False
        # Whether a chunk in the middle of a choice holds nothing but text.
        self.text_only = False
        self.counts_reasoning = False
        self._prompt_tokens = 0
        self._wholes: defaultdict[Choice, Piece] = defaultdict(Piece)

    @abstractmethod
    def head(self, *, chunk: bool) -> Json:
        """The fields beside `choices` and `usage`."""

    @abstractmethod
    def in_chunk(self, choice: Choice, piece: Piece) -> Json | None:
        """The choice as a chunk has it, or None if there is nothing to send."""

    @abstractmethod
    def in_whole(self, choice: Choice, piece: Piece) -> Json:
        """The choice as a whole reply has it."""

    def opening(self) -> list[Json]:
        """The chunks before the first token."""
        return []

    def template(self, start: Start) -> Template:
        """Completes `start` as what all the choices share."""
        given = self._given
        start.traceparent = given.traceparent
        start.request.request_id = given.id
        start.request.priority = given.priority
        if self._request.cache_salt:
            start.request.kv.cache_salt = self._request.cache_salt
        if not start.request.HasField("session_id") and (session := given.headers.get("x-session-id")):
            start.request.session_id = session
        return Template(start)

    def add_prompt(
        self, template: Template, prompt: Prompt, max_tokens: int, texts: list[TextStream] | list[None]
    ) -> None:
        """Adds one choice for each of `texts`."""
        # The rest is left for the output, which a failover sends along.
        if template.size + len(prompt.packed) > MAX_MESSAGE_BYTES * 15 // 16:
            raise ApiError(413, "The request is too large to send to a worker.")
        for sibling, text in enumerate(texts):
            choice = Choice(
                len(self.choices), prompt, text, self.model.tokenizer, self.events.send, self._take
            )
            self.choices.append(choice)
            self.work.append(Generation(template, prompt.packed, max_tokens, sibling, choice.journal, choice))
        self._prompt_tokens += prompt.length

    async def finish(self) -> Body:
        if self._request.stream:
            usage = (
                event(self.head(chunk=True) | {"choices": []} | self._totals()) if self._final_usage else b""
            )
            return Body(usage + DONE)
        scored = sum(len(c.prompt_logprobs or ()) + len(self._wholes[c].logprobs) for c in self.choices)
        return Body(self._whole() if scored <= _INLINE_POSITIONS else await asyncio.to_thread(self._whole))

    def close(self) -> None:
        """The choices refer back to this reply, and should not wait for the garbage collector."""
        self.choices.clear()
        self.work.clear()
        self._wholes.clear()

    def _whole(self) -> bytes:
        choices = [self.in_whole(choice, self._wholes[choice]) for choice in self.choices]
        return msgspec.json.encode(self.head(chunk=False) | {"choices": choices} | self._totals())

    def _take(self, choice: Choice, piece: Piece) -> None:
        if self._request.stream:
            self._send(choice, piece)
        else:
            _extend(self._wholes[choice], piece)

    def _send(self, choice: Choice, piece: Piece) -> None:
        if not self._opened:
            self._opened = True
            for chunk in self.opening():
                self.events.send(event(chunk | self._usage_so_far(choice, 0)))
        if entry := self.in_chunk(choice, piece):
            chunk = (
                self.head(chunk=True) | {"choices": [entry]} | self._usage_so_far(choice, len(choice.tokens))
            )
            if piece.finish_reason and not self._final_usage:
                chunk["system_fingerprint"] = self.model.settings.system_fingerprint
            self.events.send(event(chunk))
        if self.text_only and not (self._running_usage or choice.frame or piece.finish_reason):
            model_chunk = event(self.head(chunk=True) | {"choices": [self.in_chunk(choice, Piece(_HOLE))]})
            before, _, after = model_chunk.rpartition(msgspec.json.encode(_HOLE))
            choice.frame = before, after

    def _usage_so_far(self, choice: Choice, output: int) -> Json:
        return {"usage": _usage(choice.prompt.length, output)} if self._running_usage else {}

    def _totals(self) -> Json:
        usage = _usage(self._prompt_tokens, sum(len(choice.tokens) for choice in self.choices))
        if self.model.settings.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self.work[0].usage.cached}
        if self.counts_reasoning:
            usage["completion_tokens_details"] = {
                "reasoning_tokens": sum(c.reasoning_tokens for c in self.choices)
            }
        return {"usage": usage, "system_fingerprint": self.model.settings.system_fingerprint}


def _usage(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}


def _extend(whole: Piece, piece: Piece) -> None:
    whole.text += piece.text
    whole.token_ids += piece.token_ids
    whole.logprobs += piece.logprobs
    whole.finish_reason, whole.stop_reason, whole.parsed = (
        piece.finish_reason,
        piece.stop_reason,
        piece.parsed,
    )
