"""Requests whose token ids show whether a frontend renders and tokenizes as this engine does."""

import copy
from contextlib import suppress
from typing import Any

import msgspec
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from tokenyard_api.stubs.link_pb2 import EmbedInput, Sample
from tokenyard_worker.bridge.compat.embedding import Embedder
from tokenyard_worker.bridge.compat.errors import checked

# Normalizing, case, digits, runs of spaces, joiners, and characters beyond the basic plane.
AWKWARD = " Grüße, e\u0301 ﬁ Ｗ İ 東京\u3000مرحبا 👩\u200d👩\u200d👧\u00a0I'LL 1234567\t\r\n\n  x  "
# Jinja's own `tojson` would sort these keys and escape these characters.
_PARAMETERS = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}}
_FUNCTION = {"name": "look_up", "description": "Finds <it> & 'é'", "parameters": _PARAMETERS}
# With "none", vLLM renders tools also where it has no parser for them.
_TOOLS = {"tools": [{"type": "function", "function": _FUNCTION}], "tool_choice": "none"}
_CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "look_up", "arguments": '{"z": "<é>", "a": 1}'},
}

_SYSTEM = {"role": "system", "content": "Be brief."}
_USER = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": " Hi there. "}
_PARTS = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
_TOOL_HISTORY = [
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": '{"found": true}'},
]


def sample_requests(special_tokens: str) -> list[dict[str, Any]]:
    return [
        {"prompt": "Hello world"},
        {"prompt": AWKWARD},
        {"prompt": f"a{special_tokens} b"},
        {"messages": [_USER]},
        {"messages": [_SYSTEM, {"role": "user", "content": AWKWARD + special_tokens}]},
        {"messages": [_SYSTEM, _USER, _ANSWER | {"reasoning": "Hm."}, _USER]},
        {"messages": [{"role": "user", "content": _PARTS}]},
        {"messages": [_USER, _ANSWER], "add_generation_prompt": False, "continue_final_message": True},
        {"messages": [_USER], "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [_USER], **_TOOLS},
        {"messages": [_USER, *_TOOL_HISTORY], **_TOOLS},
    ]


async def make_samples(renderer: Any) -> list[Sample]:
    samples = []
    for body in sample_requests("".join(renderer.renderer.tokenizer.all_special_tokens[:4])):
        # Many templates refuse a system prompt or tools, each in its own way. That leaves nothing to compare.
        with suppress(Exception):
            token_ids = await _render(renderer, copy.deepcopy(body) | {"max_tokens": 1})
            samples.append(Sample(request=msgspec.json.encode(body), token_ids=token_ids))
    return samples


async def make_embedding_samples(renderer: Any, embedder: Embedder) -> list[Sample]:
    special = "".join(renderer.renderer.tokenizer.all_special_tokens[:4])
    cases: list[tuple[str, dict[str, Any]]] = [
        (AWKWARD, {"add_special_tokens": True}),
        (f"A{special} b", {"add_special_tokens": False}),
        (AWKWARD, {"add_special_tokens": True, "truncate_prompt_tokens": 6}),
    ]
    prompts = await embedder.prompts([EmbedInput(text={"text": text, **more}) for text, more in cases])
    return [
        Sample(request=msgspec.json.encode({"input": text, **more}), token_ids=prompt)
        for (text, more), prompt in zip(cases, prompts, strict=True)
        if isinstance(prompt, list)
    ]


async def _render(renderer: Any, body: dict[str, Any]) -> list[int]:
    if "messages" in body:
        _, (prompt,) = checked(await renderer.render_chat(ChatCompletionRequest(**body)))
    else:
        (prompt,) = checked(await renderer.render_completion(CompletionRequest(**body)))
    return list(prompt["prompt_token_ids"])
