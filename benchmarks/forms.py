"""What the forms on the wire save: deltas and final outputs over cumulative ones, and JSON over base64."""

import asyncio
import base64
import io
import json
import os
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

from benchmarks.serving.contestants import start_core
from benchmarks.serving.model import copy_model, download
from benchmarks.serving.processes import Stack
from benchmarks.serving.report import table
from tokenyard_api import cpu
from tokenyard_api.options import BridgeOptions
from tokenyard_api.stubs.inference_pb2 import SequenceOutput

STREAMS, TOKENS = 16, 2048


async def outputs(model: Path, flags: list[str]) -> list[list[str]]:
    """Through vLLM's public `generate`, with each output serialized as the protocol has it."""
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    from tokenyard_worker.bridge.compat.config import engine_config, parse_flags

    options = BridgeOptions(model=str(model))
    llm = AsyncLLM.from_vllm_config(engine_config(parse_flags(options, flags, None), options.listen))

    async def stream(name: str, kind: Any) -> int:
        params = SamplingParams(max_tokens=TOKENS, output_kind=kind, detokenize=False, seed=2)
        size = 0
        async for output in llm.generate(tokens_input([1]), params, name):
            size += len(SequenceOutput(token_ids=output.outputs[0].token_ids).SerializeToString())
        return size

    rows = []
    for kind in RequestOutputKind:
        began = time.process_time()
        size = sum(await asyncio.gather(*(stream(f"{kind} {n}", kind) for n in range(STREAMS))))
        costs = (time.process_time() - began) * 1e6, size
        rows.append([kind.name.lower(), *(f"{cost / STREAMS / TOKENS:,.1f}" for cost in costs)])
    llm.shutdown()
    return rows


def metadata() -> list[list[str]]:
    """One image's grid, from a tensor to the wire and back."""
    import torch

    grid = torch.tensor([1, 6, 8])

    def as_json() -> int:
        torch.tensor(json.loads(text := json.dumps(grid.tolist())))
        return len(text)

    def as_base64() -> int:
        torch.save(grid, file := io.BytesIO())
        torch.load(io.BytesIO(base64.b64decode(text := base64.b64encode(file.getvalue()))), weights_only=True)
        return len(text)

    ways = {"JSON": as_json, "base64": as_base64}
    return [
        [name, f"{timeit.timeit(way, number=1000) * 1e3:,.1f}", f"{way():,}"] for name, way in ways.items()
    ]


if __name__ == "__main__":
    os.environ.update(cpu.ENVIRONMENT, VLLM_LOGGING_LEVEL="ERROR")
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder, "logs"), 18_100) as stack:
        copy_model(download(), model := Path(folder, "model"))
        rows = asyncio.run(outputs(model, start_core(stack, model)))
    print(table(["Outputs", "CPU per token, µs", "Bytes per token"], rows), end="\n\n")
    print(table(["Metadata", "CPU per image, µs", "Bytes"], metadata()))
