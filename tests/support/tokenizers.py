"""Tokenizers of the kinds that models use, as the `tokenizers` library's JSON."""

import json
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.support.engines import MODEL

KINDS = ("byte-level", "unigram", "byte-fallback")


@cache
def source(kind):
    if kind == "byte-fallback":
        return _like_llama_2()
    repository = {"byte-level": MODEL, "unigram": "google-t5/t5-small"}[kind]
    return Path(hf_hub_download(repository, "tokenizer.json")).read_bytes()


def _like_llama_2():
    """SentencePiece BPE: it adds BOS and a leading space, and spells unknown characters as bytes."""
    special = ["<unk>", "<s>", "</s>"]
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["▁", "a"], ["N", "D"], ["▁", "▁"]]
    pieces = [
        *special,
        *(f"<0x{n:02X}>" for n in range(256)),
        "▁",
        *map(chr, range(33, 127)),
        *map("".join, merges),
    ]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": name, **flags} for n, name in enumerate(special)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {piece: n for n, piece in enumerate(pieces)},
            "merges": merges,
        },
    }
    return json.dumps(tokenizer).encode()
