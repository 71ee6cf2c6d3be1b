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
from benchmarks.serving.contestants import (
    CONTESTANTS,
    LIGHT_PYTHON,
    OURS,
    PEER,
    PLAIN,
    PORTS_EACH,
    Rig,
    cached_tokens,
    require_routing,
)
from benchmarks.serving.figures import FIGURES, WARM_UP, run_load
from benchmarks.serving.model import Script, copy_agent_model, copy_model, download
from benchmarks.serving.processes import Stack


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each figure (default: 3)")
    parser.add_argument("--figures", nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=[OURS, PEER])
    parser.add_argument(
        "--output", type=Path, default=Path("build"), help="for bench.json, bench.md and the logs"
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


def measure(stacks: dict[str, Stack], script: Script, keys: list[str], runs: int) -> report.Results:
    """The figures of one rig."""
    for stack in stacks.values():
        run_load(stack, WARM_UP, script, "warm-up")
    results: report.Results = {key: {} for key in keys}
    for number in range(runs):
        print(f"Run {number + 1} of {runs}", file=sys.stderr)
        for load in dict.fromkeys(FIGURES[key].load for key in keys):
            read = [key for key in keys if FIGURES[key].load == load]
            names = [name for name in stacks if name == OURS or FIGURES[read[0]].shared]
            for turn in range(number * load.repeats, (number + 1) * load.repeats):
                seed = f"{turn} {load.dialect.path} {load.streams} {load.requests}"
                # The order alternates, so that a drift in the machine's speed favours nobody.
                for name in names[:: -1 if turn % 2 else 1]:
                    paced = name == OURS and script.is_agent and not load.step_ms
                    run = run_load(stacks[name], load, script, seed, paced)
                    for key in read:
                        results[key].setdefault(name, []).append(FIGURES[key].read(run))
    return results


def run_rig(rig: Rig, names: list[str], keys: list[str], arguments: argparse.Namespace) -> report.Results:
    print(f"Starting the {rig.name} rig", file=sys.stderr)
    with ExitStack() as cleanup:
        model = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "model")
        (copy_agent_model if rig.agent else copy_model)(arguments.model_files, model)
        stacks = {}
        for number, name in enumerate(names):
            stack = Stack(arguments.output / "bench-logs" / rig.name / name, 8000 + 1000 * number)
            stack.ports = [stack.port + PORTS_EACH * each for each in range(rig.frontends)]
            stacks[name] = cleanup.enter_context(stack)
        for wait in [CONTESTANTS[name](stack, model, rig) for name, stack in stacks.items()]:
            wait()
        results = measure(stacks, Script(model), keys, arguments.runs)
        for name in (name for name in names if name.startswith(OURS)):
            require_routing(stacks[name])
            if rig.agent and not cached_tokens(stacks[name]):
                raise SystemExit(f"No prompt had a cache hit. See {stacks[name].logs}")
        return results


def main() -> None:
    arguments = parse_arguments()
    names, output = list(dict.fromkeys(arguments.contestants)), arguments.output
    if not arguments.model_files:
        prepare_and_isolate(names)
    network.raise_loopback()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    shutil.rmtree(output / "bench-logs", ignore_errors=True)
    baselines = [figure.baseline[1] for key in arguments.figures if (figure := FIGURES[key]).baseline]
    keys = [key for key in FIGURES if key in (*arguments.figures, *baselines)]
    results: report.Results = {}
    for rig in dict.fromkeys(FIGURES[key].rig for key in keys):
        able = [name for name in names if rig == PLAIN or name in (OURS, PEER)]
        results |= run_rig(rig, able, [key for key in keys if FIGURES[key].rig == rig], arguments)
        # A later rig's failure should not cost these figures.
        (output / "bench.md").write_text(report.markdown(results, names, arguments.runs) + "\n")
    if ratios := report.ratios(results):
        (output / "bench.json").write_text(json.dumps(ratios, indent=2) + "\n")
    print((output / "bench.md").read_text())


if __name__ == "__main__":
    main()
