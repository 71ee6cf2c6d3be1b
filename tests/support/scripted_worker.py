"""A worker for vLLM whose model says what the test has written down. `tests.support.scripts` explains it."""

import json
import os
import re
import time
import zlib
from pathlib import Path

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.cpu.logits_processors import LogitsProcessor, LogitsProcRequestState

from tokenyard_worker.cpu.worker import TorchCpuWorker

FOLDER = Path(os.environ["TOKENYARD_TEST_SCRIPTS"])
SLOW = os.environ.get("TOKENYARD_TEST_SLOW") == "1"


class ScriptedWorker(TorchCpuWorker):
    def compile_or_warm_up_model(self):
        result = super().compile_or_warm_up_model()
        states = LogitsProcRequestState.from_request_state(self.model_runner.req_states)
        self.model_runner.sampler.logits_processors.append(Scripts(self.vllm_config, states))
        return result


class Scripts(LogitsProcessor):
    def __init__(self, config, states):
        self.tokenizer = cached_tokenizer_from_config(config.model_config)
        self.states = states
        self.turns = {}

    def add_request(self, index, params):
        self.turns.pop(index, None)
        return True

    def apply(self, logits, context):
        slow = False
        for row, index in enumerate(context.expanded_idx_mapping.tolist()):
            length = int(self.states.prompt_len_np[index])
            if index not in self.turns:
                self.turns[index] = self.turn_for(self.states.all_token_ids[index, :length].tolist())
            name, tokens, slow_range = self.turns[index]
            position = int(context.pos[row]) + 1 - length
            if 0 <= position < len(tokens):
                logits[row, tokens[position]] += 1000
            if SLOW and position in range(*slow_range):
                (FOLDER / f"{name}.slow").touch()
                slow = True
        if slow:
            time.sleep(0.4)
        return logits

    def turn_for(self, prompt):
        text = self.tokenizer.decode(prompt, skip_special_tokens=False)
        if match := re.search(r"script-(\w+)", text):
            turns = json.loads((FOLDER / f"{match[1]}.json").read_text())
            turn = turns[min(text.count("<tool_response>"), len(turns) - 1)]
            return match[1], turn["tokens"], turn["slow"]
        checksum = self.tokenizer.encode(str(zlib.crc32(repr(prompt).encode())), add_special_tokens=False)
        end = self.tokenizer.encode("</think>", add_special_tokens=False)
        return "", [*end, *checksum, self.tokenizer.eos_token_id], (0, 0)
