"""What the operator costs on a real control plane, while it brings resources up and afterwards.

Each resource has a Secret of its own, and three pods that only seem to run, but whose frontends answer.
"""

import argparse
import json
import re
import resource as limits
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from tests.support.cluster import ControlPlane, started
from tests.support.operator import PRETEND_PODS, Operator, conditions, pretend_node, resource, secret
from tokenyard_api.resource import KIND

# Nobody else applies, and the operator's other writes are all followed by an apply of the status.
_APPLIES = re.compile(r'^apiserver_request_total\{.*verb="APPLY".*\} (\S+)$', re.MULTILINE)


def applies(admin: Any) -> int:
    return round(sum(map(float, _APPLIES.findall(admin.http.get("/metrics").text))))


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def peak_mebibytes(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def bring_up(admin: Any, count: int, per_namespace: int) -> dict[str, float]:
    """Seconds from the first resource until all have their objects and a status, and until all are ready."""
    namespaces = [admin.new_namespace() for _ in range(0, count, per_namespace)]
    places = {f"model-{number}": namespaces[number // per_namespace] for number in range(count)}
    for name, kube in places.items():
        kube.create(secret(name, {"token": "x"}))
    start, seconds = time.monotonic(), dict[str, float]()
    for name, kube in places.items():
        kube.create(resource(name, credentials={"huggingFace": {"secret": name}}))
    while "ready_seconds" not in seconds:
        time.sleep(max(2, count / 200))
        bodies = (body for kube in namespaces for body in kube.list(KIND))
        states = [conditions(body).get("Ready", {}).get("status") for body in bodies]
        if all(states):
            seconds.setdefault("reconciled_seconds", time.monotonic() - start)
        if set(states) == {"True"}:
            seconds["ready_seconds"] = time.monotonic() - start
    return seconds


def measure(count: int, per_namespace: int, idle_seconds: float) -> dict[str, float]:
    with started("--control-plane") as state, tempfile.TemporaryDirectory() as temporary:
        cluster, folder = ControlPlane(state), Path(temporary)
        operator = Operator(cluster, folder, "tokenyard", {"podTemplates": PRETEND_PODS})
        with pretend_node(cluster, folder) as admin, operator:
            process = psutil.Process(operator.process.popen.pid)
            figures = bring_up(admin, count, per_namespace)
            writes, cpu = applies(admin), cpu_seconds(process)
            time.sleep(idle_seconds)
            return figures | {
                "cpu_seconds_until_ready": cpu,
                "idle_percent_of_a_core": 100 * (cpu_seconds(process) - cpu) / idle_seconds,
                "idle_writes": applies(admin) - writes,
                "peak_mebibytes": peak_mebibytes(process),
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.operator_scale", description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[200, 2000], help="of resources")
    parser.add_argument("--idle", type=float, default=600, help="seconds; the default covers every timer")
    # Kubernetes' own controllers match each pod with every Service and budget of its namespace.
    parser.add_argument("--per-namespace", type=int, default=200, help="resources (default: 200)")
    arguments = parser.parse_args()
    # The stand-in for the frontends has a socket for each resource.
    most_files = limits.getrlimit(limits.RLIMIT_NOFILE)[1]
    limits.setrlimit(limits.RLIMIT_NOFILE, (most_files, most_files))
    for count in arguments.counts:
        measured = measure(count, arguments.per_namespace, arguments.idle)
        figures = {name: round(value, 1) for name, value in measured.items()}
        print(json.dumps({"resources": count} | figures), flush=True)
