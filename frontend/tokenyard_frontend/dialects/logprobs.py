"""Log probabilities, from the link's arrays to the forms that replies have."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from tokenyard_api.stubs.inference_pb2 import PromptInfo, SequenceOutput
from tokenyard_frontend.models.tokenizer import Tokenizer

# JSON has no minus infinity.
_LOWEST = -9999.0


class Score(NamedTuple):
    token: int
    logprob: float
    rank: int
    text: str


# Gives the scores at one place in a text: first the token that stands there, then the other candidates.
# They are worked out only when the reply is written, which for a long one is in a thread.
Position = Callable[[], list[Score]]
Name = Callable[[Score], str]


def positions(
    tokenizer: Tokenizer, tokens: Sequence[int], at: int, given: SequenceOutput | PromptInfo
) -> list[Position]:
    """The positions of `tokens[at:]`."""
    # To vLLM, a prompt's first token has no score, and so is no part of a character.
    first = int(isinstance(given, PromptInfo))

    def scores(offset: int) -> list[Score]:
        place = at + offset
        others = given.candidate_tokens[offset].tokens if given.candidate_tokens else ()
        found = {tokens[place]: (given.logprobs[offset], given.ranks[offset])}
        found |= {other.id: (other.logprob, other.rank) for other in others}
        before = tokens[max(first, place - 4) : place]
        return [Score(t, max(p, _LOWEST), r, tokenizer.label(t, before)) for t, (p, r) in found.items()]

    return [partial(scores, offset) for offset in range(len(given.logprobs))]


def _worked_out(scored: list[Position]) -> Iterator[list[Score]]:
    return (position() for position in scored)


def namer(as_ids: bool) -> Name:
    return (lambda score: f"token_id:{score.token}") if as_ids else (lambda score: score.text)


def for_chat(scored: list[Position], name: Name, most: int | None) -> dict[str, Any]:
    def entry(score: Score, spelled: str) -> dict[str, Any]:
        return {"token": name(score), "logprob": score.logprob, "bytes": list(spelled.encode())}

    return {
        "content": [
            entry(position[0], position[0].text)
            | {"top_logprobs": [entry(s, name(s)) for s in position[:most]]}
            for position in _worked_out(scored)
        ]
    }


def for_completion(
    scored: list[list[Score]], name: Name, offset: int, unscored: str | None
) -> dict[str, Any]:
    """`unscored` is the first token of an echoed prompt, which has no probability."""
    tokens = [name(position[0]) for position in scored]
    own: list[float | None] = [position[0].logprob for position in scored]
    top: list[dict[str, float] | None] = [_by_name(position, name) for position in scored]
    if unscored is not None:
        tokens, own, top = [unscored, *tokens], [None, *own], [None, *top]
    offsets = list(accumulate(map(len, tokens), initial=offset))[:-1]
    return {"text_offset": offsets, "token_logprobs": own, "tokens": tokens, "top_logprobs": top}


def _by_name(position: list[Score], name: Name) -> dict[str, float]:
    """Of two candidates that are spelled alike, the likelier one stays."""
    named: dict[str, float] = {}
    for score in position:
        named[name(score)] = max(score.logprob, named.get(name(score), _LOWEST))
    return named


def for_prompt(scored: list[Position] | None) -> list[dict[int, dict[str, Any]] | None] | None:
    if scored is None:
        return None
    return [None] + [
        {s.token: {"logprob": s.logprob, "rank": s.rank, "decoded_token": s.text} for s in position}
        for position in _worked_out(scored[1:])
    ]


def for_native(scored: list[Position]) -> dict[str, Any]:
    def entry(score: Score) -> dict[str, Any]:
        return {"token_id": score.token, "logprob": score.logprob, "rank": score.rank or None}

    return {
        "content": [
            entry(position[0]) | {"top_logprobs": list(map(entry, position))}
            for position in _worked_out(scored)
        ]
    }
