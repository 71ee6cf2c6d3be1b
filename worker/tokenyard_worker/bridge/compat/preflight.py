"""Checks a configuration in a pod that has no GPU.

vLLM then takes the machine for a CPU, and its whole configuration would refuse much that a GPU can do. A
wrong refusal blocks a rollout, so only the parts that do not depend on the device are built here.
"""

from vllm.config import ParallelConfig

from tokenyard_api import cpu
from tokenyard_worker.bridge.compat.config import (
    Flags,
    blaming_flags,
    check_parsers,
    engine_args,
    engine_config,
)

# The model's configuration asks the device whether it can do these.
_DEVICE_SWITCHES = ("enable_sleep_mode", "enable_cumem_allocator", "checkpoint_prepare_on_startup")
_PARALLEL_FLAGS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel"),
    *("prefill_context_parallel_size", "decode_context_parallel_size"),
)


def check(flags: Flags, listen: str) -> None:
    if cpu.is_on():
        # This is the device that it will run on.
        engine_config(flags, listen)
        return
    for name in _DEVICE_SWITCHES:
        setattr(flags.args, name, False)
    with blaming_flags():
        arguments = engine_args(flags)
        model = arguments.create_model_config()
        sizes = {name: getattr(arguments, name) for name in _PARALLEL_FLAGS}
        parallel = ParallelConfig(**sizes, is_moe_model=model.is_moe)
        model.verify_with_parallel_config(parallel)
        arguments.create_speculative_config(model, parallel)
        check_parsers(flags, model)
