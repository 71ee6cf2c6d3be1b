"""Streams that are cut and continued, on real vLLM with the small blocks and the scheduling of a GPU."""

import json
import random
from itertools import count

import pytest
from tokenizers import Tokenizer

from tests.engine.calls import forward, generate, join_deltas, request
from tests.support.pools import total
from tests.support.tiny_text import launch_tiny

pytestmark = pytest.mark.vllm

CUTS = 50
PROMPT = random.Random(0).choices(range(100, 40_000), k=21)
WORDS = {"type": "string", "pattern": "^([a-z] ){22}$"}
SCHEMA = {"type": "object", "properties": {"words": WORDS}, "required": ["words"]}
TOOL = {"type": "function", "function": {"name": "walk", "parameters": SCHEMA, "strict": True}}
CHAT = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "walk"}}}
KINDS = {
    "greedy": {"tokens": 56, "stopping": {"ignore_eos": True}},
    "grammar": {"tokens": 300, "decoding": {"structured_output": {"regex": r"([a-z]{1,3},){26}"}}},
    "penalties and seed": {
        "tokens": 56,
        "temperature": 0.8,
        "sampling": {"seed": 7, "top_k": 20},
        "decoding": {"frequency_penalty": 1.5, "presence_penalty": 0.5, "repetition_penalty": 1.3},
        "stopping": {"ignore_eos": True},
    },
    "tool call": {"tokens": 120},
}
_salts = count()


@pytest.fixture(
    scope="module", params=["asynchronous", pytest.param("synchronous", marks=pytest.mark.exhaustive)]
)
def engine(request, tiny_model, tmp_path_factory):
    if request.param == "asynchronous":
        yield request.getfixturevalue("tiny_bridge")
        return
    with launch_tiny(tmp_path_factory.mktemp("sync"), tiny_model, "--no-async-scheduling") as server:
        yield server.wait_ready()


@pytest.fixture(scope="module")
def start(tiny_model):
    # A random model would fill a call with the white space that JSON allows.
    tokenizer = Tokenizer.from_file(f"{tiny_model}/tokenizer.json")
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    no_padding = {token: -100 for token, text in enumerate(texts) if text.isspace()}

    def start(kind, salt, sent=()):
        fields = {"request": request(PROMPT, **KINDS[kind], kv={"cache_salt": salt}), "sent": sent}
        if kind == "tool call":
            fields["request"].decoding.logit_bias.update(no_padding)
            fields["chat_request"] = json.dumps(CHAT).encode()
        return fields

    return start


def cache_hits(engine):
    return total(forward(engine, "/metrics", method="GET")[1], "vllm:prefix_cache_hits_total")


@pytest.mark.parametrize("cached", [False, True], ids=["cold", "cached"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_continues_identically_from_any_place(engine, start, kind, cached):
    salt = f"whole {next(_salts)}"
    (whole,) = generate(engine, start(kind, salt))
    cuts = random.Random(kind).choices(range(1, len(whole.tokens)), k=CUTS)
    hits_before = cache_hits(engine)

    # Under a salt of its own, a stream finds nothing in the cache.
    starts = [start(kind, salt if cached else f"cold {next(_salts)}", whole.tokens[:cut]) for cut in cuts]
    rests = generate(engine, *starts)

    assert [rest.tokens for rest in rests] == [whole.tokens[cut:] for cut in cuts]
    assert {rest.finish.num_output_tokens for rest in rests} == {len(whole.tokens)}
    hits = cache_hits(engine) - hits_before
    assert hits > CUTS * len(PROMPT) if cached else hits == 0
    if kind == "tool call":
        _, _, (call,) = expected = join_deltas(each["delta"] for each in whole.parsed)
        assert (call["name"], len(json.loads(call["arguments"])["words"])) == ("walk", 44)
        for cut, rest in zip(cuts, rests, strict=True):
            assert join_deltas(each["delta"] for each in whole.parsed[:cut] + rest.parsed) == expected
