"""Loaded into a worker under Triton's interpreter, so that it runs what a GPU's worker would."""

from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.cpu.model_runner import CPUModelRunner
from vllm.v1.worker.mm_encoder_model_runner import MMEncoderModelRunner

# The interpreter cannot run the kernel for top-k and top-p.
topk_topp_sampler.HAS_TRITON = False


class EncoderRunner(MMEncoderModelRunner, CPUModelRunner):
    """vLLM's CPU worker would run the language model, which an encoder has not loaded."""


def model_runner(config, device):
    return (EncoderRunner if config.is_mm_encoder_only else CPUModelRunner)(config, device)


cpu_worker.CPUModelRunner = model_runner


class Extension:
    """vLLM asks for a class."""
