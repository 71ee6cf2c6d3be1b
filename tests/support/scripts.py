"""Real vLLM, with its own handlers and parsers, on a tiny model whose tokens the test chooses.

A prompt that holds `script-NAME` gets that script's next turn: one for each tool result so far. Any other
prompt gets its own checksum, so two equal answers mean two equal prompts. An engine that is started as `slow`
crawls through the part of a turn between two `SLOW` marks, which gives the test time to kill it there.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.support.cluster import ROOT
from tests.support.engines import launch_bridge
from tests.support.processes import eventually

SLOW = "\0"
CONTEXT = 32768
FLAGS = (
    *(
        "--block-size=16",
        f"--kv-cache-memory-bytes={2**27}",
        "--max-num-seqs=64",
        f"--max-model-len={CONTEXT}",
    ),
    "--worker-cls=tests.support.scripted_worker.ScriptedWorker",
)


def tool_call(name, /, **arguments):
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False).replace("\\u0000", SLOW)
    return f"<tool_call>\n{text}\n</tool_call>"


class Scripts:
    def __init__(self, folder, model):
        self.folder, self.model = folder, str(model)
        self._environment = {"TOKENYARD_TEST_SCRIPTS": str(folder), "PYTHONPATH": str(ROOT)}

    def write(self, name, *turns):
        """Returns the words that ask for it."""
        tokenizer = Tokenizer.from_file(f"{self.model}/tokenizer.json")
        written = []
        for turn in turns:
            parts = [tokenizer.encode(part).ids for part in f"{turn}<|im_end|>".split(SLOW)]
            slow = (len(parts[0]), len(parts[0] + parts[1])) if len(parts) > 1 else (0, 0)
            written.append({"tokens": [token for part in parts for token in part], "slow": slow})
        return self.write_turns(name, written)

    def write_turns(self, name, turns):
        (self.folder / f"{name}.json").write_text(json.dumps(turns))
        return f"script-{name}"

    def wait_until_slow(self, *names):
        eventually(lambda: all((self.folder / f"{name}.slow").exists() for name in names), timeout=100)

    def launch_bridge(self, *flags, slow=False, env=None, **options):
        env = self._environment | {"TOKENYARD_TEST_SLOW": str(int(slow))} | (env or {})
        return launch_bridge(self.folder, *FLAGS, *flags, env=env, **{"model": self.model} | options)


@pytest.fixture(scope="session")
def scripts(tiny_model, vllm_sdist, tmp_path_factory):
    """Their model has Qwen3's chat template."""
    folder = tmp_path_factory.mktemp("scripts")
    model = Path(shutil.copytree(tiny_model, folder / "model", symlinks=True))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    with tarfile.open(vllm_sdist) as files:
        member = next(each for each in files if each.name.endswith("/chat/tests/templates/qwen3.jinja"))
        (model / "chat_template.jinja").write_bytes(files.extractfile(member).read())
    return Scripts(folder, model)
