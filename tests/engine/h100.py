"""Makes vLLM in this process believe that it has eight H100s. It can then resolve a configuration."""

import sys
import types

_EXTENSIONS = (
    *("_C_stable_libtorch", "_moe_C_stable_libtorch"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"),
)


def pretend():
    """Call it before anything imports vLLM."""
    for name in _EXTENSIONS:
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    import torch

    find_op = torch._ops._OpNamespace.__getattr__

    def support_everything(namespace, name):
        """vLLM asks its compiled extension which kernels the device supports."""
        if namespace.name in ("_C", "_moe_C") and "support" in name:
            return lambda *_: True
        return find_op(namespace, name)

    torch._ops._OpNamespace.__getattr__ = support_everything
    import vllm.platforms

    vllm.platforms.resolve_current_platform_cls_qualname = lambda: f"{__name__}.H100"
    vllm.platforms._current_platform = None


def __getattr__(name):
    """vLLM looks the platform up by name, and its base class cannot be imported before that."""
    if name != "H100":
        raise AttributeError(name)
    from vllm.platforms.cuda import DeviceCapability, NonNvmlCudaPlatform

    class H100(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100 80GB HBM3")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
        device_count = classmethod(lambda cls: 8)
        is_cumem_allocator_available = classmethod(lambda cls: True)

    return H100
