"""What is measured: each figure, the load that it is taken under, and its target."""

import random
from collections.abc import Callable
from statistics import median, quantiles
from typing import NamedTuple

import uvloop

from benchmarks.serving.load import BadReplyError, Load, Timing, drive, make_bodies, verify, verify_overlap
from benchmarks.serving.processes import Stack


class Run(NamedTuple):
    load: Load
    cpu_seconds: dict[str, float]
    timings: list[Timing]
    # Of frontend and sidecar, and of the engine server, since they started.
    peak_mebibytes: float
    engine_peak_mebibytes: float


class Figure(NamedTuple):
    title: str
    load: Load
    # Named parts, whose sum is the figure.
    read: Callable[[Run], dict[str, float]]
    # The most that ours may be, as a share of Dynamo's.
    target: float | None


def run_load(stack: Stack, load: Load, index: dict[str, int], seed: str) -> Run:
    bodies = make_bodies(load, list(index), random.Random(seed))
    before = stack.cpu_seconds()
    try:
        replies = uvloop.run(drive(stack.port, load, bodies))
        spent = {role: seconds - before[role] for role, seconds in stack.cpu_seconds().items()}
        timings = [verify(reply, index, load.tokens) for reply in replies]
        if load.requests == load.streams:
            verify_overlap(timings)
    except BadReplyError as error:
        raise SystemExit(f"A bad reply under {load}: {error}\nSee {stack.logs}") from None
    peaks = stack.peak_mebibytes("frontend", "sidecar"), stack.peak_mebibytes("engine")
    return Run(load, spent, timings, *peaks)


def _cpu_per_request(run: Run) -> dict[str, float]:
    return {role: seconds * 1e6 / run.load.requests for role, seconds in run.cpu_seconds.items()}


def _cpu_per_token(run: Run) -> dict[str, float]:
    return {role: micros / run.load.tokens for role, micros in _cpu_per_request(run).items()}


def _first_token(run: Run) -> dict[str, float]:
    return {"all": median(timing.first_token for timing in run.timings) * 1e3}


def _gap_p99(run: Run) -> dict[str, float]:
    return {"all": quantiles([gap for timing in run.timings for gap in timing.gaps], n=100)[-1] * 1e3}


def _memory(run: Run) -> dict[str, float]:
    return {"all": run.peak_mebibytes}


def _engine_memory(run: Run) -> dict[str, float]:
    return {"all": run.engine_peak_mebibytes}


WARM_UP = Load(streams=32, requests=64, prompt=1000, tokens=32)
_CROWD = Load(streams=256, requests=256)
FIGURES = {
    "token_cpu_256": Figure("CPU per token, 256 streams, µs", _CROWD, _cpu_per_token, 0.50),
    "token_cpu_64": Figure("CPU per token, 64 streams, µs", Load(64, 64), _cpu_per_token, 0.70),
    "token_cpu_8": Figure("CPU per token, 8 streams, µs", Load(8, 8, repeats=3), _cpu_per_token, 1.25),
    "token_cpu_1": Figure("CPU per token, 1 stream, µs", Load(1, 1, repeats=2), _cpu_per_token, 2.0),
    "request_cpu": Figure(
        "CPU per 1,000-token request, 16 at a time, µs",
        Load(streams=16, requests=800, prompt=1000, tokens=1, repeats=3),
        _cpu_per_request,
        0.90,
    ),
    # On a reused connection, Dynamo's first token takes 40 ms or more.
    "first_token": Figure(
        "Added time to first token, 1,000-token prompt, ms",
        Load(streams=1, requests=25, prompt=1000, tokens=1, reconnect=True, repeats=6),
        _first_token,
        1.25,
    ),
    "gap_p99": Figure("p99 gap between chunks, 256 streams, ms", _CROWD, _gap_p99, 1.0),
    "memory": Figure("Peak RSS of frontend and sidecar, MiB", _CROWD, _memory, 0.65),
    "engine_memory": Figure("Peak RSS of the engine server, MiB", Load(64, 64), _engine_memory, None),
}
