"""Usage: python -m tests.engine.families FOLDER FAMILY...

Runs a tiny model of each family in transformers and in vLLM, and leaves the outcomes in FOLDER/FAMILY.json.
vLLM is imported once, and each model gets a fork of this process.
"""

import json
import multiprocessing
import shutil
import sys
import traceback
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry

from tests.support.tiny_models import write_model

# Longer than the models' sliding windows, and than a block.
PROMPT = list(range(1000, 1020))
TOKENS = 6


def run(folder, family):
    model = write_model(folder / family, family)
    outcome = {"step": "start"}
    try:
        options = {"dtype": "float32", "enforce_eager": True, "max_num_seqs": 2, "max_model_len": 256}
        llm = LLM(str(folder / family), kv_cache_memory_bytes=2**26, async_scheduling=False, **options)
        outcome["step"] = "request"
        sampling = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=0)
        (answer,) = llm.generate({"prompt_token_ids": PROMPT}, sampling)[0].outputs
        tokens = list(answer.token_ids)
        with torch.no_grad():
            theirs = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
        outcome["vllm"] = [tokens, [each[t].logprob for each, t in zip(answer.logprobs, tokens, strict=True)]]
        outcome["transformers"] = [theirs.argmax(-1).tolist(), theirs.max(-1).values.tolist()]
    except Exception:
        outcome["error"] = traceback.format_exc()
    (folder / f"{family}.json").write_text(json.dumps(outcome))
    shutil.rmtree(folder / family)


if __name__ == "__main__":
    # It would import vLLM anew to look at each model's class.
    registry._run_in_subprocess = lambda function: function()
    for name in sys.argv[2:]:
        child = multiprocessing.get_context("fork").Process(target=run, args=(Path(sys.argv[1]), name))
        child.start()
        child.join()
