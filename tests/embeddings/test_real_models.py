"""Real pooling models on real vLLM. The engines all start together, because each takes a while."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download

from tests.embeddings.answers import embed, refusal, vectors
from tests.support.engines import launch_bridge
from tests.support.frontends import Yard, light_python
from tests.support.vllm_serve import launch_vllm_serve
from tokenyard_frontend.dialects.embeddings.inputs import ENGINE_FIELDS, EmbeddingRequest

pytestmark = pytest.mark.vllm

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAGS = {
    MINILM: ["--max-model-len=256"],
    E5: ["--max-model-len=256", '--hf-overrides={"is_matryoshka": true}'],
}
EIGHTY = "the long train waits by bridges " * 13
LONG = " ".join(f"wagon {n} waits" for n in range(200))
CASES = [
    {"input": "hi"},
    {"input": EIGHTY},
    {"input": ["query: Grüße aus 東京 🙂", "hi", "  ", "[CLS] a [SEP]", "İSTANBUL ﬁ e\u0301"]},
    # The versions of `tokenizers` disagree on these.
    {"input": ["a\u061db", "plain", "a\u166db"]},
    {"input": ["tide tables", "", "ferry times"]},
    {"input": ""},
    {"input": [101, 7632, 102]},
    {"input": [[101, 7632, 102], [0], [30521] * 256]},
    {"input": ["one", "two"], "encoding_format": "base64"},
    {"input": "hi there", "add_special_tokens": False},
    {"input": "hi", "use_activation": False, "priority": 3, "cache_salt": "x", "user": "u", "unknown": 1},
    {"input": LONG, "truncate_prompt_tokens": -1},
    *({"input": LONG, "truncate_prompt_tokens": limit} for limit in (1, 2, 3, 10)),
    {"input": LONG, "truncate_prompt_tokens": 10, "add_special_tokens": False},
    *({"input": LONG * 3, "truncate_prompt_tokens": 10, "truncation_side": s} for s in ("left", "right")),
    {"input": list(range(1000, 1300)), "truncate_prompt_tokens": 5},
    {"input": list(range(1000, 1300)), "truncate_prompt_tokens": 5, "truncation_side": "left"},
    # Only one of the models allows these.
    {"input": ["hi", EIGHTY], "dimensions": 32},
    {"input": "hi", "dimensions": 384, "encoding_format": "base64"},
    # These go to vLLM's handler.
    {"input": "hi", "padding": "max_length"},
    {"input": "hi", "normalize": True},
    {"input": [{"role": "user", "content": "hi"}]},
    # Neither allows these.
    {},
    {"input": []},
    {"input": [[]]},
    {"input": LONG},
    {"input": LONG * 3},
    {"input": [1] * 257},
    {"input": [30522]},
    {"input": [-1]},
    {"input": ["a", 1]},
    {"input": " ", "add_special_tokens": False},
    {"input": "", "add_special_tokens": False},
    *({"input": "hi", "dimensions": size} for size in (-1, 0, 385)),
    *({"input": "hi", "truncate_prompt_tokens": limit} for limit in (-2, 0, 257)),
    {"input": "hi", "encoding_format": "hex"},
]
# Prints a checksum of the ids around each character that the frontend would tokenize itself.
SPLIT_ALL = """
import sys, zlib
from pathlib import Path
from tokenyard_frontend.dialects.embeddings.characters import splits_alike
from tokenyard_frontend.models.tokenizer import Tokenizer

tokenizer = Tokenizer(Path(sys.argv[1]).read_bytes())
for start in (*range(0, 0xD800, 256), *range(0xE000, 0x32400, 256), 0xE0000, 0xE0100):
    text = " ".join(f"a{c}b" for c in map(chr, range(start, start + 256)) if splits_alike(c))
    print(hex(start), zlib.crc32(repr(tokenizer.encode(text, special_tokens=False)).encode()))
"""


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with Yard(folder := tmp_path_factory.mktemp("pooling")) as yard:

        @cache
        def start(model):
            """A worker and `vllm serve`, side by side."""
            task, flags = "embed" if model in FLAGS else "rerank", FLAGS.get(model, FLAGS[MINILM])
            bridge = yard.enter_context(launch_bridge(folder, *flags, model=model, task=task))
            oracle = model in FLAGS and yard.enter_context(launch_vllm_serve(folder, *flags, model=model))
            return yard.worker(bridge.wait_ready()), oracle

        def frontend(model, **options):
            return yard.frontend(start(model)[0], python=light_python(), **options).wait_for_workers()

        yield SimpleNamespace(frontend=frontend, oracle=lambda model: start(model)[1].wait_ready())


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((model, tokenizer), marks=[pytest.mark.exhaustive] * (model == MINILM))
        for model in FLAGS
        for tokenizer in ("frontend", "engine")
    ],
    ids="-".join,
)
def served(request, engines):
    model, tokenizer = request.param
    ours = engines.frontend(model, task="embed", use_vllm_tokenizer=tokenizer == "engine")
    assert ours.report().workers[0].capabilities.tokenizer == tokenizer
    return SimpleNamespace(model=model, ours=ours, oracle=engines.oracle(model))


def assert_same(got, wanted):
    assert got.status_code == wanted.status_code, (got.text[:300], wanted.text[:300])
    if wanted.is_success:
        varying = {"id": None, "created": None, "data": None}
        assert got.json() | varying == wanted.json() | varying
        for ours, theirs in zip(vectors(got), vectors(wanted), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-5, rel=0)


@pytest.mark.parametrize("body", CASES, ids=lambda body: json.dumps(body)[-60:])
def test_the_answer_is_that_of_vllm_serve(served, body):
    assert_same(*(each.client.post("/v1/embeddings", json=body) for each in (served.ours, served.oracle)))


def test_a_vector_has_a_fixed_size_unless_the_model_allows_another(served):
    whole = embed(served.ours, ["hi", EIGHTY])
    assert [len(vector) for vector in vectors(whole)] == [384, 384]
    assert whole.json()["usage"]["prompt_tokens"] == 3 + 80
    short, excessive = (embed(served.ours, ["hi", EIGHTY], dimensions=size) for size in (32, 385))
    if served.model == E5:
        assert [len(vector) for vector in vectors(short)] == [32, 32]
        assert refusal(excessive)[:2] == (400, "dimensions") and "[1, 384]" in excessive.text
    else:
        assert refusal(short)[:2] == (400, "dimensions") and "does not support Matryoshka" in short.text


def test_bad_requests_among_good_ones_fail_alone(served):
    texts = [f"text number {n}" for n in range(16)]
    batches = [[text, LONG] if n % 4 == 0 else [text] for n, text in enumerate(texts)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda batch: embed(served.ours, batch), batches))
    for batch, reply, wanted in zip(batches, replies, vectors(embed(served.oracle, texts)), strict=True):
        if LONG in batch:
            assert refusal(reply)[:2] == (400, "input[1]")
        else:
            assert vectors(reply) == [pytest.approx(wanted, abs=1e-5, rel=0)]


def test_vllms_other_routes_for_embeddings_answer_as_it_does(engines):
    frontend, oracle = engines.frontend(E5, task="embed"), engines.oracle(E5)
    for path, body, read in (
        ("/v2/embed", {"texts": ["hi"], "embedding_types": ["float"]}, lambda r: r["embeddings"]["float"][0]),
        ("/pooling", {"input": "hi"}, lambda reply: reply["data"][0]["data"]),
        ("/invocations", {"input": "hi"}, lambda reply: reply["data"][0]["embedding"]),
    ):
        ours, theirs = (read(server.client.post(path, json=body).json()) for server in (frontend, oracle))
        assert ours == pytest.approx(theirs, abs=1e-5)
    assert frontend.client.get("/tokenizer_info").json()["tokenizer_class"].endswith("BertTokenizer")


def test_every_field_of_vllms_request_is_honoured_or_left_to_vllm(engines):
    schemas = engines.oracle(E5).client.get("/openapi.json").json()["components"]["schemas"]
    fields = schemas["EmbeddingCompletionRequest"]["properties"].keys()
    assert fields - ENGINE_FIELDS.keys() == set(EmbeddingRequest.__struct_fields__)


def test_both_versions_of_tokenizers_agree_on_what_the_frontend_tokenizes():
    source = hf_hub_download(MINILM, "tokenizer.json")
    ours, vllms = (
        subprocess.check_output([python, "-c", SPLIT_ALL, source], text=True).splitlines()
        for python in (light_python(), sys.executable)
    )
    assert ours == vllms != []


@pytest.mark.exhaustive
def test_a_cross_encoder_reranks_and_scores(engines):
    client = engines.frontend(CROSS_ENCODER, task="rerank").client
    query, documents = "Capital of France?", ["Cats purr.", "Paris is the capital of France."]
    ranked = client.post("/rerank", json={"query": query, "documents": documents}).json()["results"]
    scored = client.post("/score", json={"queries": query, "documents": documents}).json()["data"]
    assert [result["index"] for result in ranked] == [1, 0]
    assert [each["score"] for each in scored] == pytest.approx(
        [r["relevance_score"] for r in ranked[::-1]], abs=1e-4
    )
    assert client.post("/classify", json={"input": "Hi"}).status_code == 404


@pytest.mark.exhaustive
def test_a_classifier_classifies(engines):
    frontend = engines.frontend(CROSS_ENCODER, task="classify")
    answer = frontend.client.post("/classify", json={"input": ["Hi", "Cats purr."]}).json()
    assert [(entry["index"], entry["num_classes"]) for entry in answer["data"]] == [(0, 1), (1, 1)]
    assert answer["data"][0]["probs"] != answer["data"][1]["probs"]
    assert frontend.metric("tokenyard_prompt_tokens_total") == answer["usage"]["prompt_tokens"] > 0
