"""LoRA adapters for the test model."""

import json


def write_adapter(folder, seed=0):
    """Random changes to its attention, large enough to change its answers."""
    import numpy
    from safetensors.numpy import save_file

    chance, shapes = numpy.random.default_rng(seed), {"A": (8, 576), "B": (576, 8)}
    name = "base_model.model.model.layers.{}.self_attn.o_proj.lora_{}.weight"
    weights = {
        name.format(layer, half): chance.standard_normal(shape, "float32")
        for layer in range(30)
        for half, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_model.safetensors").chmod(0o644)
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
