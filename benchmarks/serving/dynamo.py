"""The peer: NVIDIA Dynamo's frontend and sidecar, in an environment of their own."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.serving.processes import Stack, numbered

VERSION = "1.6.1"
_ENVIRONMENT = Path(
    os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokenyard", f"dynamo-{VERSION}"
)
_PYTHON = str(_ENVIRONMENT / "bin/python")
# What the two processes import. Its declared dependencies are far more.
_NEEDS = "aiohttp certifi kubernetes>=32.0.1,<33 msgspec prometheus-client psutil pydantic<=2.13.5 pyzmq"
_NEEDS += " redis<9 tqdm transformers typing-extensions uvloop zstandard"

_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_REQUEST_PLANE": "tcp",
    "DYN_EVENT_PLANE": "zmq",
    **{
        f"DYN_{part}_HOST": "127.0.0.1"
        for part in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
    },
    # A slow machine should give slow figures, and no timeouts.
    "DYN_TCP_REQUEST_TIMEOUT": "120",
    "DYN_TCP_CONNECT_TIMEOUT": "120",
    # Otherwise it runs at its defaults, with its tokenizer's cache. This is the fastest of its tokenizers.
    "DYN_LOG": "warn",
    "DYN_TOKENIZER": "fastokens",
}


def install() -> None:
    if (done := _ENVIRONMENT / ".installed").exists() and os.path.exists(_PYTHON):
        return
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, _ENVIRONMENT], check=True)
    pip = [uv, "pip", "install", "--quiet", "--python", _PYTHON]
    subprocess.run([*pip, "--no-deps", f"ai-dynamo=={VERSION}", f"ai-dynamo-runtime=={VERSION}"], check=True)
    subprocess.run([*pip, *_NEEDS.split()], check=True)
    done.touch()


def start(
    stack: Stack, *engines: str, frontend_flags: Sequence[str] = (), sidecar_flags: Sequence[str] = ()
) -> None:
    """Only inside a network namespace. Each of `engines` is the address of a server of vLLM's protocol."""
    env = _SETTINGS | {"DYN_FILE_KV": tempfile.mkdtemp(prefix="discovery-", dir=stack.logs)}
    for number, engine in enumerate(engines):
        sidecar = [_PYTHON, "-m", "dynamo.vllm.sidecar", "--grpc-endpoint", engine, *sidecar_flags]
        stack.start(numbered("sidecar", number), sidecar, env | {"DYN_SYSTEM_PORT": "0"})
    for number, port in enumerate(stack.ports):
        frontend = [_PYTHON, "-m", "dynamo.frontend", "--http-host", "127.0.0.1", "--http-port", str(port)]
        stack.start(numbered("frontend", number), [*frontend, *frontend_flags], env)
