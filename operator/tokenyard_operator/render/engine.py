"""The commands of a worker pod: its engine server's, and its sidecar's."""

import json
import re
import shlex
from contextlib import suppress
from math import ceil, prod

from tokenyard_api import cpu
from tokenyard_api.capabilities import options_for
from tokenyard_api.options import (
    ENGINE_HTTP_PORT,
    ENGINE_PORT,
    BridgeOptions,
    MockOptions,
    PoolName,
    SidecarOptions,
)
from tokenyard_api.resource.schema import seconds
from tokenyard_api.resource.spec import Spec
from tokenyard_operator.render.adapters import adapter_file
from tokenyard_operator.render.downloads import model_location
from tokenyard_operator.render.pods import LINK_TLS
from tokenyard_operator.render.transfers import transfer_flags
from tokenyard_operator.settings import Settings

# The stock image has the binary inside the Python package, and knows nothing of a pinned commit.
_START_VLLM_RS = """\
import importlib.util, os, sys
binary = importlib.util.find_spec("vllm").submodule_search_locations[0] + "/vllm-rs"
words = sys.argv[1:]
if commit := os.environ.get("TOKENYARD_COMMIT"):
    words = [*words[:2], "--revision=" + commit, *(w for w in words[2:] if not w.startswith("--revision="))]
os.environ["VLLM_RS_PYTHON"] = sys.executable
os.execv(binary, [binary, *words])
"""
KV_EVENTS_SOCKET = "ipc://@tokenyard-kv"
KV_EVENTS_FLAG = "--kv-events-config=" + json.dumps(
    {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": KV_EVENTS_SOCKET}
)
# With data parallelism, vLLM cannot give each rank such a socket.
_OWN_KV_EVENTS = re.compile(r"--kv[-_]events[-_]config|--data[-_]parallel|-dp\b")
_FLAG = re.compile(r"(--?[A-Za-z][-\w.]*)(=|\s+|$)(.*)", re.DOTALL)
# A value in quotes, or one that more flags follow. JSON and templates are neither.
_FOR_A_SHELL = re.compile(r"""['"]|(?![{\[])(.*\s)?--?[A-Za-z]""", re.DOTALL)
_PARALLELISM = re.compile(r"(?:^| )(?:--([tpd])[a-z]+[-_]parallel[-_]size|-([tpd])p)[ =](\d+)")


def engine_command(spec: Spec, name: PoolName, settings: Settings, preflight: bool = False) -> list[str]:
    if spec.engine.server == "vllm-rs":
        # It has no way to check its flags without starting.
        words = ["serve", model_location(spec), *(["--help"] if preflight else _vllm_rs_flags(spec, name))]
        return ["python3", "-c", _START_VLLM_RS, *words]
    process = MockOptions if spec.engine.server == "mock" else BridgeOptions
    options = process(
        model=model_location(spec),
        revision=spec.revision,
        served_name=spec.name,
        preflight=preflight,
        **options_for(process, spec),
    )
    collector = settings.tracing.endpoint if process is BridgeOptions else ""
    tracing = [f"--otlp-traces-endpoint={collector}"] if collector else []
    return [*options.command(), "--", *tracing, *_engine_flags(spec, name)]


def sidecar_options(spec: Spec, name: PoolName) -> SidecarOptions:
    stock = spec.engine.server == "vllm-rs"
    return SidecarOptions(
        pool=name,
        engine_server=spec.engine.server,
        link_tls=LINK_TLS,
        adapters=adapter_file(spec),
        startup_timeout=seconds(spec.engine.startup_timeout),
        model=model_location(spec) if stock else None,
        revision=spec.revision if stock else None,
        engine_arg=tuple(_vllm_rs_flags(spec, name)) if stock else (),
        **options_for(SidecarOptions, spec),
    )


def _engine_flags(spec: Spec, name: PoolName) -> list[str]:
    pool = spec.pools[name]
    args = transfer_flags(spec, name)
    args += (word for item in (*spec.engine.args, *pool.args) for word in _words(item))
    if spec.engine.server == "mock":
        return args
    return [*(_tensor_parallelism(pool.gpus, args) if pool.gpus else cpu.FLAGS), *args]


def _words(item: str) -> list[str]:
    """People write a flag and its value as one item of the list, and paste parts of a command line."""
    if not (parts := _FLAG.fullmatch(item.strip())):
        return [item]
    flag, joint, value = parts.groups()
    if _FOR_A_SHELL.match(value):
        with suppress(ValueError):
            return shlex.split(re.sub(r"\s\\\s", " ", item))
    return [flag, value] if joint.isspace() else [parts[0]]


def _tensor_parallelism(gpus: int, args: list[str]) -> list[str]:
    """Takes the GPUs that pipeline and data parallelism leave."""
    sizes = {long or short: max(int(size), 1) for long, short, size in _PARALLELISM.findall(" ".join(args))}
    size = gpus // prod(sizes.values())
    return [] if "t" in sizes or size < 2 else [f"--tensor-parallel-size={size}"]


def _vllm_rs_flags(spec: Spec, name: PoolName) -> list[str]:
    flags = _engine_flags(spec, name)
    return [
        "--host=127.0.0.1",
        f"--grpc-port={ENGINE_PORT}",
        f"--port={ENGINE_HTTP_PORT}",
        f"--served-model-name={spec.name}",
        *([f"--revision={spec.revision}"] if spec.revision else []),
        f"--engine-ready-timeout-secs={ceil(seconds(spec.engine.startup_timeout))}",
        "--scheduling-policy=priority",
        *([] if any(map(_OWN_KV_EVENTS.match, flags)) else [KV_EVENTS_FLAG]),
        *flags,
    ]
