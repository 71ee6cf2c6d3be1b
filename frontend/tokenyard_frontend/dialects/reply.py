"""The life of a generated reply, streamed or whole. Each route gives it its own form."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, ClassVar

import msgspec
from aiohttp import web

from tokenyard_api.connections import MAX_MESSAGE_BYTES
from tokenyard_api.errors import ApiError
from tokenyard_api.stubs.link_pb2 import Start
from tokenyard_frontend.dialects.choice import Choice, Piece
from tokenyard_frontend.dialects.prompts import Prompt
from tokenyard_frontend.dialects.requests import Request, StreamOptions
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.models.text import TextStream
from tokenyard_frontend.pools.dispatcher import Dispatcher
from tokenyard_frontend.pools.job import Home
from tokenyard_frontend.server.call import Call, Usage
from tokenyard_frontend.server.events import DONE, EventStream, event

Json = dict[str, Any]

# Stands for a token's text while a chunk's frame is made.
_HOLE = "\0text\0"
# A reply with logprobs for more tokens is written in a thread, while the other streams flow.
_INLINE_POSITIONS = 128


class Reply(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, call: Call, dispatcher: Dispatcher, model: Model, request: Request) -> None:
        self.dispatcher, self.model = dispatcher, model
        self._call, self._request = call, request
        if call.body.get("stream_options") and not request.stream:
            raise ApiError(400, "`stream_options` needs `stream`.", "stream_options")
        options, forced = request.stream_options or StreamOptions(), model.settings.enable_force_include_usage
        self._final_usage = forced or options.include_usage
        self._running_usage = forced or (options.include_usage and options.continuous_usage_stats)
        self.id = self.id_prefix + (call.id if call.named else request.request_id or call.id)
        self.created = int(time.time())
        self.choices: list[Choice] = []
        self.events = EventStream(call)
        # Whether chunks have begun. Until then, an error is an HTTP error.
        self.streaming = False
        # Whether a chunk in the middle of a choice holds nothing but text.
        self.text_only = False
        self.counts_reasoning = False
        self._prompt_tokens = 0
        self._wholes: defaultdict[Choice, Piece] = defaultdict(Piece)
        self._finished = 0
        self._error: ApiError | None = None
        self._begun, self._ended = asyncio.Event(), asyncio.Event()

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

    def add_prompt(self, prompt: Prompt, plan: Start, texts: list[TextStream] | list[None]) -> None:
        """Adds one choice for each of `texts`."""
        plan.traceparent, plan.request.request_id = self._call.traceparent, self._call.id
        plan.request.priority = self._call.priority
        plan.packed_prompt = prompt.packed
        if self._request.cache_salt:
            plan.request.kv.cache_salt = self._request.cache_salt
        if not plan.request.HasField("session_id") and (session := self._call.header("X-Session-ID")):
            plan.request.session_id = session
        for sibling, text in enumerate(texts):
            self.choices.append(Choice(self, prompt, plan, sibling, text))
        # The rest is left for the output, which a failover sends along.
        if self.choices[-1].size > MAX_MESSAGE_BYTES * 15 // 16:
            raise ApiError(413, "The request is too large to send to a worker.")
        self._prompt_tokens += prompt.length

    async def run(self) -> web.StreamResponse:
        try:
            home = Home() if len(self.choices) > 1 else None
            for choice in self.choices:
                choice.home = home
                self.dispatcher.submit(choice)
            await self._begun.wait()
            if self.streaming:
                return await self._stream()
            if self._error:
                raise self._error
            scored = sum(len(c.prompt_logprobs or ()) + len(self._wholes[c].logprobs) for c in self.choices)
            small = scored <= _INLINE_POSITIONS
            return self._call.reply(self._whole() if small else await asyncio.to_thread(self._whole))
        finally:
            # In reverse, or each would make room for the next one in the queue.
            for choice in reversed(self.choices):
                self.dispatcher.finish(choice)
            if output := sum(len(choice.tokens) for choice in self.choices):
                self._call.usage = Usage(self._prompt_tokens, self.choices[0].cached_tokens, output)
            # They refer back to this reply, and should not wait for the garbage collector.
            self.choices.clear()
            self._wholes.clear()

    def _whole(self) -> bytes:
        choices = [self.in_whole(choice, self._wholes[choice]) for choice in self.choices]
        return msgspec.json.encode(self.head(chunk=False) | {"choices": choices} | self._totals())

    async def _stream(self) -> web.StreamResponse:
        if self._ended.is_set():
            return await self.events.open(self._conclude())
        response = await self.events.open()
        await self._ended.wait()
        await response.write_eof(self._conclude())
        return response

    def _conclude(self) -> bytes:
        """Records the status, and gives the last events."""
        if self._error:
            self._call.status = self._error.status
            return event(self._error.body()) + DONE
        self._call.status = 200
        usage = event(self.head(chunk=True) | {"choices": []} | self._totals()) if self._final_usage else b""
        return usage + DONE

    def take(self, choice: Choice, piece: Piece) -> None:
        if self._error:
            return
        if self._request.stream:
            self._send(choice, piece)
        else:
            _extend(self._wholes[choice], piece)
        self._finished += piece.finish_reason is not None
        if self._finished == len(self.choices):
            self._end()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        for choice in self.choices:
            choice.frame = None
        self._end()

    def _end(self) -> None:
        self._begun.set()
        self._ended.set()

    def _send(self, choice: Choice, piece: Piece) -> None:
        if not self.streaming:
            self.streaming = True
            self._begun.set()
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
            usage["prompt_tokens_details"] = {"cached_tokens": self.choices[0].cached_tokens}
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
