"""The output items of a response, whole and as they are streamed."""

from secrets import token_hex
from typing import Protocol

from tokenyard_frontend.dialects.replies import Json

# An event's type, and its fields beside the item's place and the sequence number.
Event = tuple[str, Json]


class OutputItem(Protocol):
    """A thought, a text or a call. `text` is what it has so far, or None before its first delta."""

    id: str
    # Its deltas, without the `delta` itself.
    delta: Event

    def as_json(self, text: str | None, status: str, /) -> Json: ...

    def first_events(self) -> list[Event]: ...

    def last_events(self, text: str, /) -> list[Event]: ...


class Thought:
    """An item of the type `reasoning`."""

    def __init__(self) -> None:
        self.id = f"rs_{token_hex(8)}"
        self.delta: Event = "response.reasoning_text.delta", {"content_index": 0}

    def as_json(self, text: str | None, status: str | None) -> Json:
        content = None if text is None else [self._part(text)]
        return {"id": self.id, "type": "reasoning", "summary": [], "content": content, "status": status}

    def first_events(self) -> list[Event]:
        return [("response.content_part.added", {"content_index": 0, "part": self._part("")})]

    def last_events(self, text: str) -> list[Event]:
        return [
            ("response.reasoning_text.done", {"content_index": 0, "text": text}),
            ("response.content_part.done", {"content_index": 0, "part": self._part(text)}),
        ]

    @staticmethod
    def _part(text: str) -> Json:
        return {"type": "reasoning_text", "text": text}


class Text:
    """An item of the type `message`."""

    def __init__(self) -> None:
        self.id = f"msg_{token_hex(8)}"
        self.delta: Event = "response.output_text.delta", {"content_index": 0, "logprobs": []}

    def as_json(self, text: str | None, status: str) -> Json:
        content = [self._part(text)] if text else []
        return {"id": self.id, "type": "message", "role": "assistant", "content": content, "status": status}

    def first_events(self) -> list[Event]:
        part: Json = self._part("") | {"logprobs": []}
        return [("response.content_part.added", {"content_index": 0, "part": part})]

    def last_events(self, text: str) -> list[Event]:
        return [
            ("response.output_text.done", {"content_index": 0, "text": text, "logprobs": []}),
            ("response.content_part.done", {"content_index": 0, "part": self._part(text)}),
        ]

    @staticmethod
    def _part(text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}


class FunctionCall:
    """An item of the type `function_call`. Its text is its arguments."""

    def __init__(self, call_id: str, namespace: str | None, name: str) -> None:
        self.id = f"fc_{token_hex(8)}"
        self.delta: Event = "response.function_call_arguments.delta", {}
        self._fields = {"call_id": call_id, "name": name, "namespace": namespace}

    def as_json(self, text: str | None, status: str) -> Json:
        return {
            "id": self.id,
            "type": "function_call",
            **self._fields,
            "arguments": text or "",
            "status": status,
        }

    def first_events(self) -> list[Event]:
        return []

    def last_events(self, text: str) -> list[Event]:
        return [("response.function_call_arguments.done", {"name": self._fields["name"], "arguments": text})]
