"""A vLLM platform plugin that runs the CUDA wheel without a GPU.

The scheduler and the model runner are vLLM's own, and plain PyTorch stands in for the compiled kernels.
vLLM loads every installed plugin, so this one does nothing unless it is switched on.
"""

import os

from tokenyard_api.cpu import SWITCH


def register() -> str | None:
    return "tokenyard_worker.cpu.platform.TorchCpuPlatform" if os.environ.get(SWITCH) == "1" else None
