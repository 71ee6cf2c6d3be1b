"""The model's files, and the words that the fake engine core speaks and the load generator checks.

A reply is a run of consecutive words, so a lost, repeated or reordered token shows. The index of its
first word is how long the core held the request, in units of TICK.
"""

import json
import re
import shutil
from pathlib import Path

from scripts import models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_STREAMS = 4096
SERVED_NAME = "bench"
TICK = 10e-6  # seconds


def download() -> Path:
    return Path(models.download(MODEL, models.WITHOUT_WEIGHTS))


def copy_model(source: Path, folder: Path, context: int = 8192) -> None:
    """Without weights, and without the `Digits` pre-tokenizer, which Dynamo's fast tokenizer cannot load."""
    folder.mkdir()
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((folder / "config.json").read_bytes()) | {"max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    steps = tokenizer["pre_tokenizer"]["pretokenizers"]
    (tokenizer["pre_tokenizer"],) = (step for step in steps if step["type"] != "Digits")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def load_words(model: Path) -> dict[str, int]:
    """Each one-token word of a byte-level BPE vocabulary with its id, commonest first."""
    vocab: dict[str, int] = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
    ranked = sorted(vocab, key=vocab.__getitem__)
    return {token[1:]: vocab[token] for token in ranked if re.fullmatch("Ġ[a-z]{2,}", token)}
