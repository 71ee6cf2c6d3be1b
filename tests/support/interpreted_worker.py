"""Loaded into a worker under Triton's interpreter, which cannot run the kernel for top-k and top-p."""

from vllm.v1.sample.ops import topk_topp_sampler

topk_topp_sampler.HAS_TRITON = False


class Extension:
    """vLLM asks for a class."""
