"""Streams of vLLM's own handlers, cut after every piece and continued from their notes."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import grpc
import pytest

from tests.support.dialects import CHAT, DIALECTS, RESPONSES, body_for, joined, without_chance
from tests.support.scripts import tool_call
from tokenyard_api.stubs.link_pb2 import HttpRequest, Note, Replay
from tokenyard_api.stubs.link_pb2_grpc import LinkStub

pytestmark = pytest.mark.vllm

CALLS = f"<think>Hm 🙂</think>Sure.{tool_call('note', text='東')}{tool_call('note', text='b')}"
WORDS = "<think>a</think>One, 東京, two, three, four."


class Stream:
    def __init__(self, engine, path, body):
        self.engine, self.path = engine, path
        self.body = body | {"stream": True, "cache_salt": uuid4().hex}
        self.pieces = self.after([])

    def after(self, pieces, body=None):
        replay = Replay(seed=b"seed", started=1e9, notes=b"".join(piece.note for piece in pieces))
        body = body or self.body
        # Until it has had an output, a stream has not been told what was cached.
        if pieces and not Note.FromString(replay.notes).outputs:
            body = body | {"cache_salt": uuid4().hex}
        content = json.dumps(body).encode()
        request = HttpRequest(method="POST", path=self.path, body=content, replay=replay, progress=True)
        with self.engine.channel() as channel:
            return [reply for reply in LinkStub(channel).Forward(request) if reply.body]

    def assert_continues_from_anywhere(self):
        """Returns the events. Ids and times must be the same, too."""

        def events(pieces):
            return joined(b"".join(piece.body for piece in pieces))

        def rounded(value):
            return json.loads(
                json.dumps(value), parse_float=lambda text: pytest.approx(float(text), abs=0.01)
            )

        unbroken = events(self.pieces)
        expected = rounded(unbroken)
        with ThreadPoolExecutor(16) as pool:
            cuts = [self.pieces[:cut] for cut in range(1, len(self.pieces) + 1)]
            for sent, rest in zip(cuts, pool.map(self.after, cuts), strict=True):
                assert json.loads(json.dumps(events(sent + rest))) == expected, len(sent)
        return unbroken


@pytest.mark.parametrize("path", DIALECTS)
def test_thoughts_and_calls_continue_after_every_piece(engine, scripts, path):
    stream = Stream(engine, path, body_for(path, scripts.write("replay", CALLS), tools=True, stream=True))
    said = str(stream.assert_continues_from_anywhere())
    assert all(part in said for part in ("Hm 🙂", "Sure.", "東", '"b"'))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"stop": [", three"], "logprobs": True, "top_logprobs": 2}),
        (CHAT, {"n": 2, "temperature": 1, "seed": 1, "max_tokens": 12}),
        (CHAT, {"stream_interval": 3}),
        (
            RESPONSES,
            {"include": ["message.output_text.logprobs"], "top_logprobs": 1, "max_output_tokens": 7},
        ),
    ],
    ids=["stop", "choices", "interval", "logprobs"],
)
def test_other_options_continue_after_every_piece(engine, scripts, path, fields):
    # What vLLM counts and scores around a thought's end, or in Responses for a token without text, depends on
    # how many tokens an output happens to hold.
    words = "One, 東京, two, three, four." if path == CHAT else "One, two, three, four."
    fields = fields | {"chat_template_kwargs": {"enable_thinking": False}}
    stream = Stream(
        engine, path, body_for(path, scripts.write(f"plain{len(words)}", words), stream=True) | fields
    )
    assert "One" in str(stream.assert_continues_from_anywhere())


def test_a_stream_can_move_again_and_again(engine, scripts):
    stream = Stream(engine, RESPONSES, body_for(RESPONSES, scripts.write("replay", CALLS), tools=True))
    stream.body["cache_salt"] = uuid4().hex
    chance, sent = random.Random(1), stream.after([])[:4]
    while rest := stream.after(sent):
        sent += rest[: chance.randint(1, 9)]
    got, wanted = (joined(b"".join(piece.body for piece in pieces)) for pieces in (sent, stream.pieces))
    assert without_chance(got) == without_chance(wanted)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"instructions": "Be brief."}, "another prompt"),
        ({"user": "u"}, "other words"),
        ({"top_p": 7}, "400"),
    ],
)
def test_a_worker_that_would_answer_otherwise_sends_nothing(engine, scripts, change, cause):
    stream = Stream(engine, RESPONSES, body_for(RESPONSES, scripts.write("words", WORDS)))
    with pytest.raises(grpc.RpcError, match=cause) as refusal:
        stream.after(stream.pieces[:6], stream.body | change)
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_stream_of_several_prompts_has_no_notes(engine):
    stream = Stream(engine, "/v1/completions", {"prompt": ["a", "b"], "max_tokens": 3})
    assert not stream.pieces[-1].note


def with_tokenizer(scripts, folder, vocabulary, **changes):
    """The tiny model's shape, with random weights and room for another tokenizer."""
    config = json.loads(Path(scripts.model, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": vocabulary} | changes))
    return {"model": str(folder)}


def assert_a_call_continues(launched, words, parsers):
    with launched as engine:
        found = engine.wait_ready().activity().capabilities
        assert (found.tool_parser, found.reasoning_parser) == parsers
        for path in DIALECTS:
            stream = Stream(engine, path, body_for(path, words, tools=True, stream=True))
            assert '{"text": "東京"}' in str(stream.assert_continues_from_anywhere())


@pytest.mark.exhaustive
def test_a_model_with_mistrals_own_tokenizer_continues(scripts, tmp_path):
    import mistral_common
    from vllm.tokenizers.mistral import MistralTokenizer

    (tmp_path / "tekken.json").symlink_to(Path(mistral_common.__file__).parent / "data/tekken_240718.json")
    model = with_tokenizer(scripts, tmp_path, 2**17, eos_token_id=2)
    tokenizer = MistralTokenizer.from_pretrained(str(tmp_path))
    call = tokenizer.encode('[{"name": "note", "arguments": {"text": "東京"}}]', add_special_tokens=False)
    tokens = [tokenizer.get_vocab()["[TOOL_CALLS]"], *call, 2]
    words = scripts.write_turns("mistral", [{"tokens": tokens, "slow": (0, 0)}])
    launched = scripts.launch_bridge("--load-format=dummy", "--tokenizer-mode=mistral", **model)
    assert_a_call_continues(launched, words, ("mistral", ""))


@pytest.mark.exhaustive
def test_a_model_that_speaks_harmony_continues(scripts, tmp_path):
    from tokenizers import Tokenizer, decoders, models
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

    # Harmony makes the prompts itself, so this tokenizer need only decode.
    harmony, letters, markers = get_encoding(), bytes_to_unicode(), range(199998, 200013)
    pieces = [
        "".join(map(letters.get, harmony._inner.decode_bytes([token]))) for token in range(markers.stop)
    ]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[markers.start :])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|call|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    answer = (
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.note"
    )
    tokens = harmony.encode(answer + '<|message|>{"text": "東京"}<|call|>', allowed_special="all")
    words = scripts.write_turns("harmony", [{"tokens": tokens, "slow": (0, 0)}])
    # vLLM chooses Harmony by the model's type, and its layers by the architecture.
    model = with_tokenizer(scripts, tmp_path, markers.stop, eos_token_id=tokens[-1])
    launched = scripts.launch_bridge(
        "--load-format=dummy", '--hf-overrides={"model_type": "gpt_oss"}', **model
    )
    assert_a_call_continues(launched, words, ("openai", "openai_gptoss"))
