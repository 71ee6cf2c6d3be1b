"""The CPU time until an engine with warm caches is ready: the bridge, beside `vllm serve`."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.serving.report import table
from tests.support.engines import launch_bridge
from tests.support.vllm_serve import launch_vllm_serve

SERVERS: dict[str, Callable[[Path], Any]] = {
    "vllm serve": launch_vllm_serve,
    "The bridge": launch_bridge,
    "The bridge, as on a GPU": partial(launch_bridge, env={"TOKENYARD_FORK": "0"}),
}


def cpu_seconds(launch: Callable[[Path], Any]) -> float:
    """Of all its processes, with those that have ended."""
    with tempfile.TemporaryDirectory() as folder, launch(Path(folder)) as server:
        root = psutil.Process(server.wait_ready().process.popen.pid)
        times = [process.cpu_times() for process in (root, *root.children(recursive=True))]
        return float(
            sum(each.user + each.system + each.children_user + each.children_system for each in times)
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.restart", description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="after one start that warms the caches")
    runs = parser.parse_args().runs
    cpu_seconds(launch_bridge)
    seconds: dict[str, list[float]] = {name: [] for name in SERVERS}
    for run in range(runs):
        for name in list(SERVERS)[:: -1 if run % 2 else 1]:
            seconds[name].append(cpu_seconds(SERVERS[name]))
    theirs = median(seconds["vllm serve"])
    rows = [[name, f"{median(each):.1f}", f"{median(each) / theirs:.2f}"] for name, each in seconds.items()]
    print(table(["Server", "CPU seconds", "Of `vllm serve`'s"], rows))


if __name__ == "__main__":
    main()
