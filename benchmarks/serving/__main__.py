"""Measures the serving path beside NVIDIA Dynamo's, and writes the ratios to build/bench.json."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.serving import dynamo, network, report
from benchmarks.serving.contestants import CONTESTANTS, LIGHT_PYTHON, OURS, PEER, require_routing
from benchmarks.serving.figures import FIGURES, WARM_UP, run_load
from benchmarks.serving.model import copy_model, download, load_words
from benchmarks.serving.plot import plot
from benchmarks.serving.processes import Stack


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each figure (default: 5)")
    parser.add_argument("--figures", nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=[OURS, PEER])
    parser.add_argument(
        "--output", type=Path, default=Path("build"), help="for bench.json, the plot and the logs"
    )
    # Given to the second stage, which has no network.
    parser.add_argument("--model-files", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    return arguments


def prepare_and_isolate(contestants: list[str]) -> None:
    if sys.platform != "linux" or not shutil.which("unshare"):
        raise SystemExit("The benchmark needs Linux, and unshare from util-linux.")
    if not LIGHT_PYTHON.exists():
        raise SystemExit(f"{LIGHT_PYTHON} is missing: run `make install`.")
    if PEER in contestants:
        dynamo.install()
    network.enter("benchmarks.serving", *sys.argv[1:], f"--model-files={download()}")


def measure(stacks: dict[str, Stack], model: Path, keys: list[str], runs: int) -> report.Results:
    index = {word: number for number, word in enumerate(load_words(model))}
    for stack in stacks.values():
        run_load(stack, WARM_UP, index, "warm-up")
    results: report.Results = {key: {name: [] for name in stacks} for key in keys}
    for number in range(runs):
        print(f"Run {number + 1} of {runs}", file=sys.stderr)
        for load in dict.fromkeys(FIGURES[key].load for key in keys):
            for turn in range(number * load.repeats, (number + 1) * load.repeats):
                # The order alternates, so that a drift in the machine's speed favours nobody.
                for name in list(stacks)[:: -1 if turn % 2 else 1]:
                    run = run_load(stacks[name], load, index, f"{turn} {load}")
                    for key in (key for key in keys if FIGURES[key].load == load):
                        results[key][name].append(FIGURES[key].read(run))
    return results


def main() -> None:
    arguments = parse_arguments()
    names, output = list(dict.fromkeys(arguments.contestants)), arguments.output
    if not arguments.model_files:
        prepare_and_isolate(names)
    network.raise_loopback()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    shutil.rmtree(output / "bench-logs", ignore_errors=True)
    with ExitStack() as cleanup:
        model = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "model")
        copy_model(arguments.model_files, model)
        stacks = {
            name: cleanup.enter_context(Stack(output / "bench-logs" / name, 8000 + 20 * number))
            for number, name in enumerate(names)
        }
        for wait in [CONTESTANTS[name](stack, model) for name, stack in stacks.items()]:
            wait()
        results = measure(stacks, model, arguments.figures, arguments.runs)
        for name in (name for name in names if name.startswith(OURS)):
            require_routing(stacks[name])
    if ratios := report.ratios(results):
        (output / "bench.json").write_text(json.dumps(ratios, indent=2) + "\n")
        plot(results, output / "bench.svg")
    print(report.markdown(results, names, arguments.runs))


if __name__ == "__main__":
    main()
