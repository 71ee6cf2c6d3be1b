"""CPU per token against the number of streams."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from benchmarks.serving.figures import FIGURES
from benchmarks.serving.report import Results


def plot(results: Results, file: Path) -> None:
    keys = [key for key in results if key.startswith("token_cpu")]
    if not keys:
        return
    streams, axes = [FIGURES[key].load.streams for key in keys], Figure((6.4, 4), layout="tight").subplots()
    for name in results[keys[0]]:
        costs = [median(sum(parts.values()) for parts in results[key][name]) for key in keys]
        axes.loglog(streams, costs, marker="o", label=name)
    axes.set(xlabel="Concurrent streams", ylabel="CPU per token, µs (lower is better)")
    axes.set_xticks(streams, list(map(str, streams)))
    axes.set_yticks(ticks := [20, 50, 100, 200, 500, 1000], list(map(str, ticks)))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "same"}):
        axes.figure.figure.savefig(file, metadata={"Date": None, "Creator": None})
