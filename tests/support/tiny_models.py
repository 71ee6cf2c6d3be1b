"""Usage: python -m tests.support.tiny_models FOLDER FAMILY[:SEED]...

Writes tiny models with random weights and the test model's tokenizer, each into a folder of that name.
"""

import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from scripts.models import WITHOUT_WEIGHTS, download
from tests.support.cluster import ROOT
from tests.support.engines import MODEL, require_vllm

_SHAPE = {
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "max_position_embeddings": 1024,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    # Ten times the usual, so that every layer has a say in the next token.
    "initializer_range": 0.2,
}
_LLAMA = {"intermediate_size": 128, "num_key_value_heads": 2}
_GEMMA = _LLAMA | {"head_dim": 32, "tie_word_embeddings": True}
_EXPERTS = _LLAMA | {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 8},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 32},
    "gemma": _GEMMA,
    # A cap this low bends every score.
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.0, "sliding_window": 8},
    "gemma3_text": _GEMMA | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": _LLAMA | {"num_key_value_heads": 4},
    "phi3": _LLAMA,
    "granite": _LLAMA,
    "olmo2": _LLAMA,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 128},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 128, "init_std": 0.2},
    "bloom": {},
    "falcon": {},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "qwen3_5_text": _GEMMA | {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": _LLAMA | {"conv_dim": 128, "layer_types": ["conv", "full_attention"]},
    "gpt_oss": _EXPERTS | {"head_dim": 64, "num_local_experts": 4},
    "mamba2": {"num_heads": 8, "head_dim": 32, "n_groups": 1, "state_size": 16},
    "deepseek_v3": _EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
}


@cache
def _tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(download(MODEL, WITHOUT_WEIGHTS))


def write_model(folder, family, seed=0, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, vocab_size=len(_tokenizer()), **_SHAPE | FAMILIES[family] | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return model


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """A folder with `llama`, and `llama:1`, which differs only in its weights. Do not change them."""
    require_vllm()
    folder = tmp_path_factory.mktemp("tiny")
    subprocess.run([sys.executable, "-m", __name__, folder, "llama", "llama:1"], cwd=ROOT, check=True)
    return folder


if __name__ == "__main__":
    for name in sys.argv[2:]:
        family, _, seed = name.partition(":")
        write_model(Path(sys.argv[1], name), family, int(seed or 0))
