"""Real engines for each pool, with the flags that the operator gives them, on a tiny vision model.

To keep them between runs, start `python -m tests.support.pools`, and set the variable that it prints.
"""

import base64
import io
import os
import signal
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import ROOT
from tests.support.engines import VLLM_ENVIRONMENT, EngineServer, launch_bridge, require_vllm
from tests.support.processes import Process, eventually, free_port
from tokenyard_api.resource.spec import Spec
from tokenyard_operator.render.transfers import SIDE_CHANNELS, transfer_flags

RUNNING = "TOKENYARD_TEST_POOLS"
_POOL = {"gpus": 0, "sharedMemory": "2Mi"}
_SPEC = Spec.model_validate({"model": "m", "workers": _POOL, "prefill": _POOL, "encode": _POOL})
_FLAGS = {name: transfer_flags(_SPEC, name) for name in _SPEC.pools} | {"aggregated": ["--enable-mm-embeds"]}


def picture(colour, size=(112, 84), kind="PNG"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def image_part(image, **more):
    """From a URL, or from the bytes of a file."""
    url = image if isinstance(image, str) else "data:image/png;base64," + base64.b64encode(image).decode()
    return {"type": "image_url", "image_url": {"url": url}, **more}


def ask(frontend, *content, **body):
    """A greedy chat. Strings become text parts."""
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    defaults = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 8}
    return frontend.client.post("/v1/chat/completions", json=defaults | body)


def said(reply):
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def total(metrics, name):
    samples = (sample for family in text_string_to_metric_families(metrics) for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name)


def transfer_environment():
    env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    for channel in SIDE_CHANNELS:
        env |= {f"{channel}_HOST": "127.0.0.1", f"{channel}_PORT": str(free_port())}
    return env


def write_vision_model(folder):
    require_vllm()
    model = folder / "model"
    command, env = ["python3", "-m", "tests.support.tiny_vision", model], {"PYTHONPATH": str(ROOT)}
    with Process(command, folder / "model.log", VLLM_ENVIRONMENT | env) as maker:
        assert maker.popen.wait() == 0, maker.output()
    return model


@contextmanager
def launch_pools(folder):
    model = write_vision_model(folder)
    with ExitStack() as stack:

        def launch(flags):
            env = transfer_environment()
            flags = (*flags, f"--kv-cache-memory-bytes={2**24}", "--limit-mm-per-prompt.video=0")
            return stack.enter_context(
                launch_bridge(folder, *flags, env=env, model=str(model), multimodal=True)
            )

        first, *others = _FLAGS
        engines = {first: launch(_FLAGS[first])}
        # What vLLM finds out about the model's class by then is cached for the others.
        eventually(lambda: "loading the model" in engines[first].process.output(), 900, 0.5)
        engines |= {name: launch(_FLAGS[name]) for name in others}
        yield {name: engine.wait_ready() for name, engine in engines.items()}


@contextmanager
def pool_engines(folder):
    """By pool, and one that works alone as `aggregated`."""
    if addresses := os.environ.get(RUNNING):
        yield dict(zip(_FLAGS, map(EngineServer, addresses.split(",")), strict=True))
        return
    with launch_pools(folder) as engines:
        yield engines


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory() as scratch, launch_pools(Path(scratch)) as kept:
        print(f"export {RUNNING}={','.join(e.address for e in kept.values())}  # logs: {scratch}", flush=True)
        signal.pause()
