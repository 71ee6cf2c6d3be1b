"""Results as ratios and as Markdown."""

import os
import platform
import re
import sys
from pathlib import Path
from statistics import median

from benchmarks.serving import dynamo
from benchmarks.serving.contestants import OURS, PEER
from benchmarks.serving.figures import FIGURES
from benchmarks.serving.processes import ROLES
from tokenyard_api.stubs import VLLM_VERSION

# By figure and contestant: the parts of each run.
Results = dict[str, dict[str, list[dict[str, float]]]]


def _totals(runs: list[dict[str, float]]) -> list[float]:
    return [sum(parts.values()) for parts in runs]


def ratios(results: Results) -> dict[str, float]:
    found = {}
    for key, runs in results.items():
        name, other = FIGURES[key].baseline or (PEER, key)
        if FIGURES[key].target and OURS in runs and (baseline := results[other].get(name)):
            found[key] = round(median(_totals(runs[OURS])) / median(_totals(baseline)), 3)
    return found


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _spread(runs: list[dict[str, float]]) -> str:
    totals = _totals(runs)
    return f"{_number(median(totals))} ({_number(min(totals))}–{_number(max(totals))})" if any(totals) else ""


def _by_role(runs: list[dict[str, float]]) -> str:
    return " + ".join(
        _number(median(parts[role] for parts in runs)) for role in ROLES if runs and role in runs[0]
    )


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    cores = f"{count} cores ({model[1] if model else platform.machine()})"
    return f"{cores}, Python {platform.python_version()}, vLLM {VLLM_VERSION}"


def markdown(results: Results, names: list[str], runs: int) -> str:
    shares, totals, parts = ratios(results), [], []
    judged = ["Ratio", "Target"] if shares else []
    for key, by_name in results.items():
        figure, share = FIGURES[key], shares.get(key)
        verdict = [""] * len(judged)
        if share is not None and figure.target:
            verdict = [f"{share:.2f}{', missed' if share > figure.target else ''}", f"{figure.target:.2f}"]
        totals.append(
            [f"`{key}`", figure.title, *(_spread(by_name.get(name, [])) for name in names), *verdict]
        )
        if any(cells := [_by_role(by_name.get(name, [])) for name in names]):
            parts.append([f"`{key}`", *cells])
    peer = f", Dynamo {dynamo.VERSION}" if PEER in names else ""
    return "\n\n".join(
        [
            f"Medians of {runs} or more interleaved runs (lowest–highest), on {_machine()}{peer}.",
            table(["Key", "Measures", *names, *judged], totals),
            "The CPU figures as frontend + sidecar + engine server:",
            table(["Key", *names], parts),
        ]
    )
