"""A request's messages, in the form that vLLM hands to a chat template."""

import json
from typing import Any

from tokenyard_api.errors import ApiError

Message = dict[str, Any]

# Each kind of text part, and the key that holds its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "refusal": "refusal"}
# One coding client opens its system prompt with a line that changes on every request. vLLM drops it.
_BILLING_LINE = "x-anthropic-billing-header"


class NeedsEngine(Exception):
    """The request uses something that only vLLM's own handlers have."""

    def __init__(self, field: str | None, what: str | None = None) -> None:
        super().__init__(what or f"`{field}`")
        self.field = field


def normalize(messages: list[Message], *, as_parts: bool) -> list[Message]:
    if not messages:
        raise ApiError(400, "messages must be a non-empty list.", "messages")
    return [_normalize(message, f"messages[{i}]", as_parts) for i, message in enumerate(messages)]


def _normalize(message: Message, where: str, as_parts: bool) -> Message:
    role = message.get("role")
    if "author" in message:
        raise NeedsEngine(where, "A message with an author")
    if not isinstance(role, str):
        raise ApiError(400, f"{where} needs a `role`.", f"{where}.role")
    texts = _texts(message, f"{where}.content")
    if role == "system":
        texts = [rest for text in texts if (rest := _without_billing_line(text)) is not None]
    result: Message = {"role": role}
    if as_parts and role != "tool":
        result["content"] = [{"type": "text", "text": text} for text in texts]
    else:
        result["content"] = "\n".join(texts if as_parts else filter(None, texts))
    if role == "assistant":
        result |= _assistant_fields(message, where)
    elif role == "tool" and "tool_call_id" in message:
        result["tool_call_id"] = message["tool_call_id"]
    result |= {key: message[key] for key in ("name", "task") if isinstance(message.get(key), str)}
    if role == "developer":
        if message.get("tools"):
            raise NeedsEngine(f"{where}.tools")
        result["tools"] = None
    return {"thinking": result["reasoning"], **result} if "reasoning" in result else result


def _texts(message: Message, where: str) -> list[str]:
    content = message.get("content", [])
    if message["role"] == "assistant":
        if not content and isinstance(refusal := message.get("refusal"), str) and refusal:
            return [refusal]
        if content is None:
            return []
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise ApiError(400, f"{where} must be a string or a list of parts.", where)
    return [_part_text(part, f"{where}[{i}]") for i, part in enumerate(content)]


def _part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise ApiError(400, f"{where} must be a string or an object.", where)
    text = part.get(_TEXT_KEYS.get(str(part.get("type"))))
    if not isinstance(text, str) or len(part) > 2:
        raise NeedsEngine(where, "A content part that is not plain text")
    return text


def _without_billing_line(text: str) -> str | None:
    return (text.partition("\n")[2] or None) if text.startswith(_BILLING_LINE) else text


def _assistant_fields(message: Message, where: str) -> Message:
    fields: Message = {}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list):
            raise ApiError(400, f"{where}.tool_calls must be a list.", f"{where}.tool_calls")
        fields["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    reasoning = message.get("reasoning")
    if reasoning is None:
        reasoning = message.get("reasoning_content")
    if isinstance(reasoning, str):
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
    elif reasoning is not None:
        raise NeedsEngine(f"{where}.reasoning", "Reasoning that is not text")
    return fields


def _tool_call(call: object, where: str) -> Message:
    """The keys are in vLLM's order, which shows wherever a template prints a call as JSON."""
    match call:
        case {
            "id": str(id),
            "type": "function",
            "function": {"name": str(name), "arguments": str(arguments)},
        }:
            return {
                "id": id,
                "function": {"arguments": _arguments(arguments), "name": name},
                "type": "function",
            }
    raise ApiError(
        400, f'{where} needs an `id`, "type": "function", and its `name` and `arguments` as strings.', where
    )


def _arguments(text: str) -> dict[str, Any]:
    """Like vLLM, lets a conversation go on after a call that the model left unfinished."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def plain_text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def without_developer_role(messages: list[Message]) -> list[Message]:
    """For a template without that role: instructions of both kinds become one opening system message."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    instructions = [m for m in messages if m["role"] in ("system", "developer")]
    rest = [m for m in messages if m["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        return [{k: v for k, v in messages[0].items() if k != "tools"} | {"role": "system"}, *rest]
    return [{"role": "system", "content": "\n\n".join(filter(None, map(plain_text, instructions)))}, *rest]
