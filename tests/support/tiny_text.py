"""A Llama with random weights, so small that a step of real vLLM takes milliseconds."""

import json
from pathlib import Path

import pytest

from tests.support.engines import launch_bridge

WIDTH, LAYERS = 64, 2
# A GPU's blocks are this small, so short answers fill several.
SMALL_BLOCKS = ("--block-size=16", f"--kv-cache-memory-bytes={2**25}", "--max-num-seqs=32")


def write_tiny_model(folder, source):
    """It has the tokenizer of the model in `source`."""
    import numpy as np
    from safetensors.numpy import save_file

    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(source / name)
    config = json.loads((source / "config.json").read_text())
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS, "head_dim": 32}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))

    chance = np.random.default_rng(0)

    def matrix(rows=WIDTH):
        # Weights this large make each token depend on all before it.
        return chance.normal(0, 0.25, (rows, WIDTH)).astype(np.float32)

    ones = np.ones(WIDTH, np.float32)
    weights = {"model.embed_tokens": matrix(config["vocab_size"]), "lm_head": matrix(config["vocab_size"])}
    weights["model.norm"] = ones
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        weights |= {f"{layer}.self_attn.{name}_proj": matrix() for name in "qkvo"}
        weights |= {f"{layer}.mlp.{name}_proj": matrix() for name in ("gate", "up", "down")}
        weights |= {f"{layer}.{name}_layernorm": ones for name in ("input", "post_attention")}
    save_file({f"{name}.weight": value for name, value in weights.items()}, folder / "model.safetensors")
    return str(folder)


@pytest.fixture(scope="session")
def tiny_model(thinking_model, tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), Path(thinking_model))


def launch_tiny(folder, model, *flags, env=None):
    options = {"model": model, "env": env, "tool_parser": "hermes", "native_generate": True}
    return launch_bridge(folder, *SMALL_BLOCKS, "--enable-prompt-tokens-details", *flags, **options)


@pytest.fixture(scope="session")
def tiny_bridge(tiny_model, tmp_path_factory):
    """It schedules asynchronously, as GPUs do."""
    with launch_tiny(tmp_path_factory.mktemp("tiny-bridge"), tiny_model, "--async-scheduling") as server:
        yield server.wait_ready()
