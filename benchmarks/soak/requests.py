"""The requests of the soak, and whether an answer is the right one."""

import json
import random
from dataclasses import dataclass
from typing import Any

from tokenyard_worker.mock.model import Model

_MODEL = Model()
# A prompt with this in it is long enough for the prefill pool.
_FILLER = "tide tables " * 30


@dataclass(frozen=True)
class Case:
    """One request, and the text of each of its choices."""

    path: str
    body: dict[str, Any]
    texts: list[str]
    # Seconds after which the client leaves, if it does.
    hangs_up_after: float | None

    def kinds(self) -> list[str]:
        has = {
            "streamed": self.body["stream"],
            "stop string": "stop" in self.body,
            "n above 1": self.body["n"] > 1,
            "logprobs": "logprobs" in self.body,
            "hang-up": self.hangs_up_after is not None,
        }
        return [kind for kind, present in has.items() if present]


def make_case(number: int, chance: random.Random) -> Case:
    text = f"Request {number}. " + (_FILLER if chance.random() < 0.2 else "")
    # A few last long enough to be continued from a worker's progress reports.
    tokens = chance.randrange(150, 250) if chance.random() < 0.03 else chance.randrange(2, 32)
    body: dict[str, Any] = {"max_tokens": tokens, "seed": number, "n": chance.choice([1, 1, 1, 1, 2, 3])}
    body["stream"] = chance.random() < 0.6
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    chat = chance.random() < 0.5
    prompt: Any = [{"role": "user", "content": text}] if chat else text
    body["messages" if chat else "prompt"] = prompt
    if chance.random() < 0.15:
        body["logprobs"] = True if chat else 1
    seeds = range(number, number + body["n"])
    texts = [_MODEL.expected_text(prompt, tokens, seed).rstrip("\ufffd") for seed in seeds]
    if chance.random() < 0.2 and len(texts[0]) > 8:
        at = chance.randrange(len(texts[0]) - 4)
        body["stop"] = texts[0][at : at + 4]
        texts = [whole.partition(body["stop"])[0] for whole in texts]
    hangs_up_after = chance.uniform(0, tokens / 100) if chance.random() < 0.05 else None
    return Case("/v1/chat/completions" if chat else "/v1/completions", body, texts, hangs_up_after)


def read_chunks(case: Case, content: bytes) -> list[dict[str, Any]]:
    """Of a whole reply, or of as much of a stream as has come."""
    if not case.body["stream"]:
        return [json.loads(content)]
    events = content.split(b"\n\n")[:-1]
    return [json.loads(event[6:]) for event in events if event.startswith(b"data: {")]


def is_right(case: Case, chunks: list[dict[str, Any]], complete: bool) -> bool:
    texts = [""] * case.body["n"]
    finishes = 0
    scored = 0
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        message = choice.get("delta") or choice.get("message") or {}
        texts[choice["index"]] += choice.get("text") or message.get("content") or ""
        finishes += bool(choice["finish_reason"])
        logprobs = choice["logprobs"] or {}
        scored += len(logprobs.get("tokens") or logprobs.get("content") or ())
    if not complete:
        return all(map(str.startswith, case.texts, texts))
    counted = chunks[-1]["usage"]["completion_tokens"]
    right_count = "stop" in case.body or counted == case.body["n"] * case.body["max_tokens"]
    right_scores = scored == (counted if "logprobs" in case.body else 0)
    return texts == case.texts and finishes == case.body["n"] and right_count and right_scores
