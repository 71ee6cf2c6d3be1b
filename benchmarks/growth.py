"""What the serving path costs at a large size, beside a tenth of that size."""

import sys
import tempfile
from pathlib import Path

from benchmarks.serving import contestants, network
from benchmarks.serving.figures import WARM_UP, run_load
from benchmarks.serving.load import Load
from benchmarks.serving.model import copy_model, download, load_words
from benchmarks.serving.processes import Stack
from benchmarks.serving.report import table

# The workers and the load, at a tenth and in full. Steps are as slow, or as quick, as two cores allow.
SIZES = {
    "2,560 streams": [(1, Load(n, n, tokens=96, step_ms=200)) for n in (256, 2560)],
    "20,000-token outputs": [(1, Load(16, 16, tokens=n, step_ms=2)) for n in (2000, 20_000)],
    "100,000-token prompts": [(1, Load(8, 5_000_000 // n, prompt=n, tokens=1)) for n in (10_000, 100_000)],
    "100 workers": [(n, Load(8 * n, 8 * n, tokens=96, step_ms=200)) for n in (10, 100)],
}


def measure(stack: Stack, model: Path, workers: int, load: Load) -> tuple[float, float]:
    """µs for each token, and KiB for each stream. Frontend and sidecar are new for each load."""
    contestants.start_data_plane(stack, model, "bridge", [], workers)()
    index = {word: number for number, word in enumerate(load_words(model))}
    idle = run_load(stack, WARM_UP._replace(streams=2, requests=4), index, "warm-up").peak_mebibytes
    run = run_load(stack, load, index, str(load))
    tokens = load.requests * max(load.prompt, load.tokens)
    return sum(run.cpu_seconds.values()) * 1e6 / tokens, (run.peak_mebibytes - idle) * 1024 / load.streams


def main(files: Path) -> None:
    network.raise_loopback()
    rows = []
    with tempfile.TemporaryDirectory() as folder, Stack(Path("build/bench-growth-logs"), 8000) as stack:
        copy_model(files, model := Path(folder, "model"), context=2**17)
        contestants.start_bridge(stack, model, contestants.start_core(stack, model))
        for name, sizes in SIZES.items():
            pairs = zip(*(measure(stack, model, *size) for size in sizes), strict=True)
            rows.append(
                [name, *(f"{small:,.1f} → {large:,.1f} ({large / small:.2f})" for small, large in pairs)]
            )
    print(table(["From a tenth to", "CPU per token, µs", "Memory per stream, KiB"], rows))


if __name__ == "__main__":
    if sys.argv[1:]:
        main(Path(sys.argv[1]))
    else:
        network.enter("benchmarks.growth", str(download()))
