"""One answer's way through vLLM's tool and reasoning parsers, as in `vllm serve`.

The detokenizer is vLLM's, but it runs here and not in the engine, so that it can be given the tokens
that another worker sent. Parsers depend on how their input is cut, so they get one token at a time.
"""

import asyncio
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import msgspec
from vllm.entrypoints.openai.chat_completion.message_assembly import assemble_chat_message_fields
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest, ChatMessage
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.entrypoints.serve.utils.tool_calls_utils import resolve_finish_reason
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from tokenyard_worker.bridge.compat.errors import checked
from tokenyard_worker.server.engine import Job
from tokenyard_worker.server.jobs import json_object

# Sent tokens that the parsers take at once, before other streams get their turn.
REPLAY_BATCH = 64


class Ending(NamedTuple):
    """In vLLM's terms."""

    reason: str
    stop: int | str | None = None


class ChatRequest:
    """A client's request, after the parsers have adjusted it."""

    def __init__(self, renderer: Any, request: Any, prompt: list[int]) -> None:
        self.renderer, self.request, self.prompt = renderer, request, prompt
        self.template_kwargs = renderer.effective_chat_template_kwargs(request)

    @classmethod
    async def of(cls, renderer: Any, job: Job) -> Self:
        prompt = list(job.prompt)
        # Given the prompt's ids in this way, vLLM renders nothing, but still checks and adjusts the request.
        rendered = {
            "kv_transfer_params": {"prompt_token_ids": prompt},
            "echo": False,
            "return_prompt_text": False,
        }
        body = {"messages": []} | json_object(job.chat_request, "chat_request") | rendered
        chat = cls(renderer, ChatCompletionRequest.model_validate(body), prompt)
        checked(await renderer.render_chat(chat.request))
        return chat

    def new_parser(self) -> Any:
        renderer = self.renderer
        return renderer.parser and renderer.parser(
            renderer.renderer.tokenizer,
            self.request.tools,
            chat_template_kwargs=self.template_kwargs,
            model_config=renderer.model_config,
        )

    def sampling(self) -> dict[str, Any]:
        """The sampling parameters that parsers change."""
        changed = {
            "structured_outputs": self.request.extract_structured_outputs(),
            "skip_special_tokens": self.request.skip_special_tokens,
            "spaces_between_special_tokens": self.request.spaces_between_special_tokens,
        }
        return {name: value for name, value in changed.items() if value is not None}

    def reasoning_gate(self) -> dict[str, Any]:
        """Tells the engine from where on a grammar applies."""
        parser = self.new_parser()
        reasons = parser is not None and parser.reasoning_parser is not None
        return {
            "reasoning_ended": self.request.resolve_reasoning_ended(parser, self.prompt),
            "reasoning_parser_kwargs": {"chat_template_kwargs": self.template_kwargs} if reasons else None,
        }


class ChatAnswer:
    """Takes tokens, and gives the JSON of the link's `Output.parsed`."""

    def __init__(self, chat: ChatRequest, params: Any, streamed: bool) -> None:
        self._chat, self._parser, self._streamed = chat, chat.new_parser(), streamed
        self._tool_options = {
            "enable_auto_tools": chat.renderer.enable_auto_tools,
            "parser_cls": chat.renderer.parser,
        }
        self._deltas = ChatStreamProcessor(chat.request, self._parser, **self._tool_options)
        request = SimpleNamespace(
            request_id="", sampling_params=params, prompt_token_ids=chat.prompt, prompt_embeds=None
        )
        self._detokenizer = IncrementalDetokenizer.from_new_request(chat.renderer.renderer.tokenizer, request)
        self.ending: Ending | None = None

    @classmethod
    async def start(cls, chat: ChatRequest, job: Job, params: Any) -> Self:
        """Replays the sent tokens. With deltas, stop strings are matched here, so `params` loses them."""
        answer = cls(chat, params, streamed=not job.final_only)
        if job.progress or not job.final_only:
            params.stop, params.detokenize = [], False
        for count, token in enumerate(job.sent, 1):
            answer.feed([token])
            if count % REPLAY_BATCH == 0:
                await asyncio.sleep(0)
        return answer

    def feed(self, tokens: Sequence[int], ending: Ending | None = None) -> bytes:
        """Takes one token, or none with an ending. A whole answer gives nothing until its end."""
        # A token that stops the answer has no text, unless it did so by completing a stop string.
        silent = ending is not None and ending.reason == "stop" and not isinstance(ending.stop, str)
        stop = self._detokenizer.update(list(tokens), silent)
        self.ending = ending = Ending("stop", stop) if stop else ending
        if not (self._streamed or ending):
            return b""
        text = self._detokenizer.get_next_output_text(finished=ending is not None, delta=self._streamed)
        parsed = self._delta(text, tokens) if self._streamed else self._message(text)
        parsed["stop_reason"] = ending and ending.stop
        if ending and self._parser and self._parser.reasoning_parser:
            parsed["reasoning_tokens"] = self._parser.count_reasoning_tokens(
                tuple(self._detokenizer.output_token_ids)
            )
        return msgspec.json.encode(parsed)

    def _delta(self, text: str, tokens: Sequence[int]) -> dict[str, Any]:
        delta, reason = self._deltas.step(
            text, list(tokens), self.ending and self.ending.reason, self._chat.prompt
        )
        return {"delta": delta and delta.model_dump(mode="json", exclude_unset=True), "finish_reason": reason}

    def _message(self, text: str) -> dict[str, Any]:
        request = self._chat.request
        parts = (None, text, list[Any]())
        if self._parser:
            self._parser.set_prompt_token_ids(self._chat.prompt)
            parts = self._parser.parse(
                text,
                request,
                enable_auto_tools=self._chat.renderer.enable_auto_tools,
                model_output_token_ids=self._detokenizer.output_token_ids,
            )
        fields = assemble_chat_message_fields(request, *parts, **self._tool_options)
        # The role depends on the messages, which only the frontend has.
        message = ChatMessage(role="assistant", **fields._asdict()).model_dump(mode="json")
        reason = resolve_finish_reason(self.ending and self.ending.reason, request, bool(fields.tool_calls))
        return {"message": message, "finish_reason": reason}
