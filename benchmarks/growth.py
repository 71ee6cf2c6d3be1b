"""What the serving path costs at a large size, beside a tenth of that size."""

import sys
import tempfile
from pathlib import Path

from benchmarks.serving import contestants, network
from benchmarks.serving.figures import WARM_UP, run_load
from benchmarks.serving.load import Load
from benchmarks.serving.model import Script, copy_model, download
from benchmarks.serving.processes import Stack
from benchmarks.serving.report import table

# The workers and the load, at a tenth and in full. Steps are as slow, or as quick, as two cores allow.
SIZES = {
    "2,560 streams": [(1, Load(n, n, tokens=96, step_ms=200)) for n in (256, 2560)],
    "20,000-token outputs": [(1, Load(16, 16, tokens=n, step_ms=2)) for n in (2000, 20_000)],
    "100,000-token prompts": [(1, Load(8, 5_000_000 // n, prompt=n, tokens=1)) for n in (10_000, 100_000)],
    "100 workers": [(n, Load(8 * n, 8 * n, tokens=96, step_ms=200)) for n in (10, 100)],
}
COSTS = ("CPU per token, µs", "Memory per stream, KiB", "Of that, added by the load")


def measure(stack: Stack, model: Path, workers: int, load: Load) -> tuple[float, float, float]:
    """The three COSTS. Frontend and sidecar are new for each load."""
    contestants.start_data_plane(stack, model, "bridge", [], workers, routed=workers == 1)()
    script = Script(model)
    run_load(stack, WARM_UP._replace(streams=2, requests=4), script, "warm-up")
    stack.forget_peaks()
    idle = stack.peak_mebibytes("frontend", "sidecar")
    run = run_load(stack, load, script, str(load.requests))
    tokens = load.requests * max(load.prompt, load.tokens)
    sizes = (size * 1024 / load.streams for size in (run.peak_mebibytes, run.peak_mebibytes - idle))
    return sum(run.cpu_seconds.values()) * 1e6 / tokens, next(sizes), next(sizes)


def compare(model: Path, sizes: list[tuple[int, Load]]) -> list[str]:
    with Stack(Path("build/bench-growth-logs"), 8000) as stack:
        # Workers that are all one sidecar would each report all of its cache.
        flags = contestants.start_core(stack, model, kv_events=sizes[0][0] == 1)
        contestants.start_bridge(stack, model, flags)
        pairs = zip(*(measure(stack, model, *size) for size in sizes), strict=True)
        return [_growth(*pair) for pair in pairs]


def _growth(small: float, large: float) -> str:
    digits = 0 if small >= 100 else 1 if small >= 1 else 2
    return f"{small:,.{digits}f} → {large:,.{digits}f}" + (f" ({large / small:.2f})" if small else "")


def main(files: Path) -> None:
    network.raise_loopback()
    with tempfile.TemporaryDirectory() as folder:
        copy_model(files, model := Path(folder, "model"), context=2**17)
        rows = [[name, *compare(model, sizes)] for name, sizes in SIZES.items()]
    print(table(["From a tenth to", *COSTS], rows))


if __name__ == "__main__":
    if sys.argv[1:]:
        main(Path(sys.argv[1]))
    else:
        network.enter("benchmarks.growth", str(download()))
