"""The model's files, and the answers that the fake engine core gives and the load generator checks.

An answer is a run of consecutive words, so a lost, repeated or reordered token shows. The index of its
first word is how long the core held the request, in units of TICK. An agent's answer has its words in three
equal parts: reasoning, text, and the argument of a tool call.
"""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from scripts import models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_STREAMS = 4096
SERVED_NAME = "bench"
TICK = 10e-6  # seconds
STEP_MS = 20

TOOL_PARSER, REASONING_PARSER = "hermes", "qwen3"
CALLED_TOOL, ARGUMENT = "tool_0", "text"
# An agent's answer of fewer tokens is cut off while it reasons.
SHORTEST_CALL = 64
# What follows each third of the words. The prompt has opened the reasoning.
_AFTER_THIRDS = (
    "</think>",
    f'<tool_call>\n{{"name": "{CALLED_TOOL}", "arguments": {{"{ARGUMENT}": "',
    '"}}\n</tool_call><|im_end|>',
)
# Spare tokens of the model become the markers.
_MARKERS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}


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


def copy_agent_model(source: Path, folder: Path) -> None:
    """With a long context, and the markers and the template of a model that reasons and calls tools."""
    context = 2**17
    copy_model(source, folder, context)
    for file in folder.glob("*.json"):
        file.write_text(re.sub("|".join(_MARKERS), lambda spare: _MARKERS[spare[0]], file.read_text()))
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    # As in Qwen3, decoding does not skip the markers.
    for token in (*tokenizer["added_tokens"], *config["added_tokens_decoder"].values()):
        token["special"] = token["content"] not in _MARKERS.values()
    config["chat_template"] = Path(__file__).with_name("agent_template.jinja").read_text()
    config["model_max_length"] = context
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def load_words(model: Path) -> dict[str, int]:
    """Each one-token word of a byte-level BPE vocabulary with its id, commonest first."""
    vocab: dict[str, int] = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
    ranked = sorted(vocab, key=vocab.__getitem__)
    return {token[1:]: vocab[token] for token in ranked if re.fullmatch("Ġ[a-z]{2,}", token)}


class Script:
    """The answers of one model."""

    def __init__(self, model: Path) -> None:
        words = load_words(model)
        self.words = list(words)
        self.index = {word: number for number, word in enumerate(words)}
        self._word_ids = list(words.values())
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.is_agent = "</think>" in (model / "tokenizer.json").read_text()
        self._after_thirds = [tokenizer.encode(text, add_special_tokens=False).ids for text in _AFTER_THIRDS]

    def calls(self, tokens: int) -> bool:
        """Whether an answer with this many tokens has a call, and ends by itself."""
        return self.is_agent and tokens >= SHORTEST_CALL

    def parts(self, tokens: int) -> tuple[int, int, int]:
        """How many words of reasoning, of text and of the argument an answer of this many tokens has."""
        if not self.calls(tokens):
            return (tokens, 0, 0) if self.is_agent else (0, tokens, 0)
        words = tokens - sum(map(len, self._after_thirds))
        return words // 3, words // 3, words - 2 * (words // 3)

    def answer(self, first_word: int, tokens: int) -> Iterator[int]:
        known = len(self._word_ids)
        word = min(first_word, known - 1)
        for count, after in zip(self.parts(tokens), self._after_thirds, strict=True):
            for number in range(word, word + count):
                yield self._word_ids[number % known]
            word += count
            if self.calls(tokens):
                yield from after
