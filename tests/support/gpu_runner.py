"""vLLM's GPU model runner and sampler, without a GPU: Triton's interpreter runs their kernels.

A step takes about half a second, so ask for few tokens.
"""

import pytest

from tests.support.cluster import ROOT
from tests.support.engines import launch_bridge

INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
EXTENSION = "--worker-extension-cls=tests.support.interpreted_worker.Extension"


def launch_gpu_runner(folder, model, *flags, **options):
    """Starts it and does not wait. It schedules as a GPU does: asynchronously, and in small blocks."""
    flags = ("--async-scheduling", "--block-size=16", f"--kv-cache-memory-bytes={2**24}", *flags)
    env = INTERPRETED | options.pop("env", {})
    return launch_bridge(folder, EXTENSION, *flags, model=str(model), env=env, **options)


@pytest.fixture(scope="session")
def gpu_runner(tiny_models, tmp_path_factory):
    """A shared bridge over a tiny random Llama with the test model's tokenizer."""
    folder = tmp_path_factory.mktemp("gpu-runner")
    with launch_gpu_runner(folder, tiny_models / "llama", native_generate=True) as server:
        yield server.wait_ready()
