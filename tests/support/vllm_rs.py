"""Stock vllm-rs on a real model, with its sidecar.

To keep one between runs, start `python -m tests.support.vllm_rs`, and set the variable that it prints.
"""

import os
import signal
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from scripts.models import commit, download
from tests.support.engines import MODEL, SERVED_NAME, VLLM_ENVIRONMENT, VLLM_FLAGS, require_vllm
from tests.support.processes import Process, eventually, free_port
from tests.support.sidecars import Sidecar
from tokenyard_operator.render.engine import StockAddresses

RUNNING = "TOKENYARD_TEST_VLLM_RS"


def binary():
    require_vllm()
    return str(Path(find_spec("vllm").submodule_search_locations[0], "vllm-rs"))


class VllmRs:
    def __init__(self, grpc_port, http_port):
        self.ports = f"{grpc_port},{http_port}"
        self.address, self.url = f"127.0.0.1:{grpc_port}", f"http://127.0.0.1:{http_port}"
        self.flags = ("--host=127.0.0.1", f"--grpc-port={grpc_port}", f"--port={http_port}")
        self.flags += (f"--served-model-name={SERVED_NAME}", "--scheduling-policy=priority", *VLLM_FLAGS)
        self.flags += (StockAddresses(kv_events=f"ipc://@tokenyard-kv-{grpc_port}").kv_events_flag,)
        self.process = None

    def start(self, folder, env=None, model=None):
        """`model` is a path."""
        # Its own downloader needs headers that some mirrors of the hub leave out.
        download(MODEL)
        source = [str(model)] if model else [MODEL, f"--revision={commit(MODEL)}"]
        env = VLLM_ENVIRONMENT | {"VLLM_RS_PYTHON": sys.executable} | (env or {})
        log = folder / f"vllm-rs-{self.ports}.log"
        self.process = Process([binary(), "serve", *source, *self.flags], log, env)
        return self

    def sidecar(self, folder, **options):
        return Sidecar(folder, self.address, engine_server="vllm-rs", engine_arg=self.flags, **options)

    def wait(self):
        def listens():
            self.process.check_running()
            return "gRPC server is ready" in self.process.output()

        if self.process:
            eventually(listens, timeout=600, interval=0.5)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        if self.process and self.process.popen.poll() is None:
            # Its engine has a process group of its own.
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.popen.pid).children(recursive=True):
                    child.kill()
            self.process.kill()


@pytest.fixture(scope="session")
def starting_vllm_rs(tmp_path_factory):
    """Ask for this before another slow fixture, and the two start side by side."""
    if ports := os.environ.get(RUNNING):
        yield VllmRs(*ports.split(","))
        return
    with VllmRs(free_port(), free_port()).start(tmp_path_factory.mktemp("vllm-rs")) as server:
        yield server


@pytest.fixture(scope="session")
def vllm_rs(starting_vllm_rs):
    return starting_vllm_rs.wait()


@pytest.fixture(scope="session")
def vllm_rs_sidecar(vllm_rs, tmp_path_factory):
    with vllm_rs.sidecar(tmp_path_factory.mktemp("vllm-rs-sidecar")) as sidecar:
        yield sidecar.wait_for("Ready")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory() as scratch,
        VllmRs(free_port(), free_port()).start(Path(scratch)) as kept,
    ):
        print(f"export {RUNNING}={kept.wait().ports}  # its log is in {scratch}", flush=True)
        kept.process.popen.wait()
