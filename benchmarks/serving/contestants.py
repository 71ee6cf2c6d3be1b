"""The serving paths under test. Each gets a fake engine core of its own."""

import re
import sys
from base64 import b64decode
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from benchmarks.serving import dynamo
from benchmarks.serving.model import MOST_STREAMS, SERVED_NAME
from benchmarks.serving.processes import Stack, get
from tokenyard_api import cpu
from tokenyard_api.options import (
    BridgeOptions,
    EngineServer,
    FrontendOptions,
    MockOptions,
    Options,
    SidecarOptions,
)
from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.link import link_secret

# The packages of the light image. `make install` makes it.
LIGHT_PYTHON = Path(sys.prefix, "light/bin/python")

# Offsets from a stack's port.
_STATUS, _LINK, _SIDECAR_STATUS, _ENGINE, _ENGINE_HTTP, _CORE, _PIPE, _BYSTANDER = range(1, 9)
_VLLM_ENVIRONMENT = cpu.ENVIRONMENT | {"VLLM_NO_USAGE_STATS": "1"}
# The others run at their cheapest, and the bridge as it ships.
_QUIET_VLLM = _VLLM_ENVIRONMENT | {"VLLM_LOGGING_LEVEL": "WARNING"}

# Returns when the stack that it has started serves.
Wait = Callable[[], None]


def start_core(
    stack: Stack, model: Path, core: str = "benchmarks.serving.engine_core", kv_events: bool = False
) -> list[str]:
    """Returns the flags with which vLLM takes it for its own."""
    port = stack.port + _CORE
    flags = [f"--model={model}", f"--handshake-port={port}", *["--kv-events"] * kv_events]
    stack.start("core", [sys.executable, "-m", core, *flags])
    batch = f"--max-num-batched-tokens={2 * MOST_STREAMS}"
    remote = ["--data-parallel-size-local=0", "--data-parallel-address=127.0.0.1"]
    # A frontend queues what goes past the limit of the engine server's own flags.
    return [*remote, f"--data-parallel-rpc-port={port}", f"--max-num-seqs={MOST_STREAMS}", batch]


def _engine_address(stack: Stack) -> str:
    return f"127.0.0.1:{stack.port + _ENGINE}"


def _start_vllm_rs(stack: Stack, model: Path, http_port: int, kv_events: bool = False) -> list[str]:
    binary = str(distribution("vllm").locate_file("vllm/vllm-rs"))
    flags = [
        f"--served-model-name={SERVED_NAME}",
        f"--port={http_port}",
        f"--grpc-port={stack.port + _ENGINE}",
    ]
    core = start_core(stack, model, kv_events=kv_events)
    stack.start("engine", [binary, "serve", str(model), *flags, *core], _QUIET_VLLM)
    return flags


def _command(python: str | Path, options: Options) -> list[str]:
    return [str(python), *options.command()[1:]]


def _write_link_secret(folder: Path) -> str:
    document = {"apiVersion": "tokenyard.dev/v1alpha1", "kind": "InferenceDeployment"}
    resource = InferenceDeployment.parse(document | {"metadata": {"name": "bench"}, "spec": {"model": "a/b"}})
    folder.mkdir(exist_ok=True)
    for name, content in link_secret(resource)["data"].items():
        (folder / name).write_bytes(b64decode(content))
    return str(folder)


def _start_bystander(stack: Stack, tls: str) -> str:
    """With one worker, a frontend has no choice and skips routing. This second one serves another model."""
    engine, link, pipe, status = (stack.port + _BYSTANDER + number for number in range(4))
    mock = MockOptions(
        model="other", listen=f"127.0.0.1:{engine}", termination_log=str(stack.logs / "other.termination")
    )
    sidecar = SidecarOptions(
        engine=mock.listen,
        engine_server="mock",
        link_tls=tls,
        link_port=link,
        pipe_port=pipe,
        status_port=status,
    )
    stack.start("other-engine", _command(LIGHT_PYTHON, mock))
    stack.start("other-sidecar", _command(LIGHT_PYTHON, sidecar))
    return f"127.0.0.1:{link}"


def start_data_plane(
    stack: Stack,
    model: Path,
    server: EngineServer,
    flags: list[str],
    workers: int = 1,
    routed: bool = False,
    **more: Any,
) -> Wait:
    """`more` are options of the frontend. Further workers are the same sidecar at other addresses."""
    port, tls = stack.port, _write_link_secret(model.parent / f"link-{stack.port}")
    sidecar = SidecarOptions(
        engine=_engine_address(stack),
        engine_server=server,
        engine_arg=tuple(flags),
        link_port=port + _LINK,
        pipe_port=port + _PIPE,
        status_port=port + _SIDECAR_STATUS,
        link_tls=tls,
    )
    addresses = [f"127.0.0.{number + 1}:{sidecar.link_port}" for number in range(workers)]
    addresses += [_start_bystander(stack, tls)] if routed else []
    frontend = FrontendOptions(
        served_name=SERVED_NAME,
        workers=tuple(addresses),
        port=port,
        status_port=port + _STATUS,
        link_tls=tls,
        **more,
    )
    stack.start("sidecar", _command(LIGHT_PYTHON, sidecar))
    stack.start("frontend", _command(LIGHT_PYTHON, frontend))
    ready = f"\ntokenyard_ready_workers {len(addresses)}.0"
    return lambda: stack.wait_for("/metrics", ready, frontend.status_port)


def require_routing(stack: Stack) -> None:
    if not re.search(r"\ntokenyard_known_prefixes [1-9]", get(stack.port + _STATUS, "/metrics")):
        raise SystemExit(f"The frontend has learnt no prefix, so routing was idle. See {stack.logs}")


def _lists_the_model(stack: Stack) -> Wait:
    return lambda: stack.wait_for("/v1/models", f'"{SERVED_NAME}"')


def start_bridge(stack: Stack, model: Path, flags: list[str], **more: Any) -> None:
    """`more` are options of the bridge."""
    bridge = BridgeOptions(
        model=str(model),
        served_name=SERVED_NAME,
        listen=_engine_address(stack),
        termination_log=str(stack.logs / "termination.log"),
        **more,
    )
    stack.start("engine", [*_command(sys.executable, bridge), "--", *flags], _VLLM_ENVIRONMENT)


def _tokenyard(stack: Stack, model: Path) -> Wait:
    start_bridge(stack, model, start_core(stack, model, kv_events=True))
    return start_data_plane(stack, model, "bridge", [], routed=True)


def _tokenyard_over_vllm_rs(stack: Stack, model: Path) -> Wait:
    flags = _start_vllm_rs(stack, model, stack.port + _ENGINE_HTTP, kv_events=True)
    return start_data_plane(stack, model, "vllm-rs", flags, routed=True)


def _dynamo(stack: Stack, model: Path) -> Wait:
    _start_vllm_rs(stack, model, stack.port + _ENGINE_HTTP)
    # Rather fail than be compared on its slow tokenizer.
    dynamo.start(stack, _engine_address(stack), "--no-tokenizer-fallback")
    return _lists_the_model(stack)


def _vllm_rs(stack: Stack, model: Path) -> Wait:
    _start_vllm_rs(stack, model, stack.port)
    return _lists_the_model(stack)


def start_vllm_serve(stack: Stack, model: Path, flags: list[str]) -> Wait:
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), f"--port={stack.port}"]
    command += [f"--served-model-name={SERVED_NAME}", "--disable-uvicorn-access-log"]
    stack.start("engine", [*command, *flags], _QUIET_VLLM)
    return _lists_the_model(stack)


def _vllm_serve(stack: Stack, model: Path) -> Wait:
    return start_vllm_serve(stack, model, start_core(stack, model))


OURS, PEER = "tokenyard", "dynamo"
CONTESTANTS: dict[str, Callable[[Stack, Path], Wait]] = {
    OURS: _tokenyard,
    PEER: _dynamo,
    "tokenyard-over-vllm-rs": _tokenyard_over_vllm_rs,
    "vllm-rs": _vllm_rs,
    "vllm-serve": _vllm_serve,
}
