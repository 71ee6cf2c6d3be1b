"""From the resource to vectors, in real pods."""

import math

import httpx
import pytest

from tests.embeddings.answers import refusal, vectors
from tests.support.operator_node import small
from tests.support.processes import eventually

pytestmark = [pytest.mark.node, pytest.mark.vllm]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.exhaustive
def test_an_embedding_model_serves_from_a_pod(node, on_node):
    def embed(given):
        with node.network():
            return httpx.post(f"{url}/v1/embeddings", json={"input": given}, trust_env=False, timeout=300)

    on_node.create(small("vectors", model=MODEL, task="embed"))
    on_node.wait("vectors", "Ready", timeout=800)
    url = node.url("vectors", on_node.namespace)
    texts = ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."]
    # kube-proxy may learn of a ready pod a moment after the operator does.
    cat, kitten, rates = vectors(eventually(lambda: embed(texts), tolerate=(httpx.ConnectError,)))

    assert len(cat) == 384
    assert math.dist(cat, kitten) < math.dist(cat, rates)
    assert on_node.conditions("vectors")["CapabilitiesMet"]["reason"] != "TokenizerFallback"
    # The limit is the model's `max_seq_length`, and the words are those of the frontend's own check.
    assert "256 tokens. The input has 302 tokens" in refusal(embed("cat " * 300))[2]
