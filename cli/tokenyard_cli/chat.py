"""A conversation with a deployment, streamed to the terminal."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from tokenyard_cli.errors import Failure, Unreachable
from tokenyard_cli.terminal import err, note, printable
from tokenyard_cli.web import open_url


@dataclass
class Conversation:
    url: str
    api_key: str | None = None
    model: str | None = None
    # Fields of the request. None leaves one to the model.
    sampling: dict[str, float | None] = field(default_factory=dict)
    messages: list[dict[str, str]] = field(default_factory=list)

    def ask(self, prompt: str) -> None:
        """Prints the answer as it comes. Reasoning goes to standard error."""
        messages = [*self.messages, {"role": "user", "content": prompt}]
        answer = ""
        for choice in self._stream(messages):
            delta = choice.get("delta") or {}
            if reasoning := delta.get("reasoning"):
                err.print(printable(reasoning), style="dim", end="")
            text = delta.get("content") or ""
            answer += text
            print(printable(text), end="\n" if choice.get("finish_reason") else "", flush=True)
            if choice.get("finish_reason") == "length":
                note("(cut off at the token limit)", "dim")
        self.messages = [*messages, {"role": "assistant", "content": answer}]

    def converse(self) -> None:
        note("Type a message. Ctrl-D ends the chat.", "dim")
        while True:
            err.print("> ", style="bold", end="")
            if not (line := sys.stdin.readline()):
                return
            try:
                if line.strip():
                    self.ask(line.strip())
            except Unreachable:
                raise
            except Failure as failure:
                note(failure, "red")

    def _stream(self, messages: list[dict[str, str]]) -> Iterator[dict[str, Any]]:
        self.model = self.model or self._first_model()
        request = {"model": self.model, "messages": messages, "stream": True, **self.sampling}
        for line in self._lines("/v1/chat/completions", json.dumps(request).encode()):
            if not line.startswith(b"data:"):
                continue
            if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                return
            event = json.loads(data)
            if "error" in event:
                raise Failure(f"\nThe answer failed: {event['error']['message']}")
            yield from event["choices"]
        raise Unreachable("\nThe connection closed before the answer ended.")

    def _first_model(self) -> str:
        try:
            return str(json.loads(b"".join(self._lines("/v1/models")))["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise Failure(f"{self.url}/v1/models lists no model.") from None

    def _lines(self, path: str, body: bytes | None = None) -> Iterator[bytes]:
        try:
            with open_url(self.url + path, body, api_key=self.api_key) as response:
                yield from response
        except HTTPError as error:
            raise Failure(_explain(error)) from None
        except (OSError, HTTPException) as error:
            raise Unreachable(f"{self.url}: {getattr(error, 'reason', error)}") from None


def _explain(error: HTTPError) -> str:
    try:
        message = json.load(error)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = error.reason
    hint = " Put your key in TOKENYARD_API_KEY." if error.code == 401 else ""
    return f"HTTP {error.code}: {message}{hint}"
