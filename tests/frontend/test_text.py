"""However tokens are split into engine steps, a client reads the same text."""

import json
import subprocess
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tokenizers
from tests.support.fleets import request_of
from tests.support.frontends import light_python, streamed_text
from tokenyard_api.stubs.inference_pb2 import FinishInfo
from tokenyard_api.stubs.link_pb2 import ModelCard, Output
from tokenyard_frontend.dialects.completions import CompletionReply
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.models.text import TextStream

PARTS = ["the", " the", " a", "E", "ND", "END", " ", "\n", "é", "東", "京", "🙂", "🚂", '"', "\\", "."]
texts = st.lists(st.sampled_from(PARTS), min_size=1, max_size=20).map("".join)
stops = st.lists(st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("".join), max_size=4)


@cache
def load(kind):
    card = ModelCard(
        tokenizer=tokenizers.source(kind), served_names=["m"], max_model_len=1000, vocab_size=10**5
    )
    model = Model(card)
    model.load_tokenizer(card)
    return model


def until_stop(text, stop_strings, keep):
    """Character by character, the slow and obvious way."""
    for end in range(1, len(text) + 1):
        if stop := next((stop for stop in stop_strings if text[:end].endswith(stop)), None):
            return text[: end if keep else end - len(stop)], "stop"
    return text, "length"


def stream(model, body, steps):
    """The chunks that a completion sends when the engine gives these lists of tokens."""
    sent = []
    reply = CompletionReply(
        request_of(body | {"stream": True}), SimpleNamespace(send=sent.append), model, None
    )
    (choice,) = reply.choices
    for number, tokens in enumerate(steps, 1):
        choice.tokens.extend(tokens)
        if len(tokens) == 1 and number < len(steps):
            complete = choice.take_token(*tokens)
        else:
            finish = FinishInfo(finish_reason=FinishInfo.LENGTH) if number == len(steps) else None
            output = Output(response={"outputs": {"token_ids": tokens, "finish_info": finish}})
            complete = choice.take_output(output)
        if complete:
            break
    events = b"".join([*sent, reply.finish().content]).split(b"\n\n")[:-2]
    return [json.loads(event.removeprefix(b"data: ")) for event in events], len(choice.tokens)


@pytest.mark.parametrize("kind", tokenizers.KINDS)
@settings(max_examples=100)
@given(text=texts, stop_strings=stops, keep=st.booleans(), cuts=st.sets(st.integers(1, 60), max_size=60))
def test_the_text_is_the_whole_decode_up_to_the_first_stop(kind, text, stop_strings, keep, cuts):
    model = load(kind)
    prompt = model.tokenizer.encode("the a", special_tokens=False)
    output = model.tokenizer.encode(text + ".", special_tokens=False)
    whole = model.tokenizer.decode(prompt + output, skip_special_tokens=True).removeprefix("the a")
    body = {"prompt": prompt, "max_tokens": 500, "stop": stop_strings, "include_stop_str_in_output": keep}
    edges = [0, *sorted(cut for cut in cuts if cut < len(output)), len(output)]
    counts = set()
    for steps in (
        [output],
        [[t] for t in output],
        [output[a:b] for a, b in pairwise(edges)],
    ):
        chunks, count = stream(model, body, steps)
        assert (streamed_text(chunks), chunks[-1]["choices"][0]["finish_reason"]) == until_stop(
            whole, stop_strings, keep
        )
        counts.add(count)
    assert len(counts) == 1


@pytest.mark.parametrize(("pieces", "sent"), [(["E", "ND"], ["", ""]), (["a", "E"], ["", "", "aE"])])
def test_no_piece_of_a_stop_string_is_sent_and_an_unmatched_tail_is(pieces, sent):
    tokenizer = load("byte-level").tokenizer
    text = TextStream(tokenizer, [1], stops=["END"])
    fed = [text.feed(*tokenizer.encode(piece, special_tokens=False)) for piece in pieces]
    assert fed + ([] if text.stopped_by else [text.flush()]) == sent


@pytest.mark.parametrize("kind", tokenizers.KINDS)
@given(
    st.lists(st.integers(0, 400), max_size=30), st.lists(st.integers(0, 400) | st.just(10**6), max_size=30)
)
def test_no_run_of_tokens_breaks_the_decoder(kind, prompt, output):
    text = TextStream(load(kind).tokenizer, prompt)
    assert all(isinstance(text.feed(token), str) for token in output)


def test_all_of_this_holds_with_the_light_images_tokenizers():
    run = subprocess.run(
        [light_python(), "-m", "pytest", "-q", __file__, "-k", "not light"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
