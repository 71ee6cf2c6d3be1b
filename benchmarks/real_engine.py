"""`vllm bench serve` against real vLLM on the CPU: behind Tokenyard, and as `vllm serve`."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.serving.report import table
from scripts.models import download
from tests.support.engines import MODEL, SERVED_NAME, VLLM_ENVIRONMENT, launch_bridge
from tests.support.frontends import Yard, light_python
from tests.support.vllm_serve import VLLM, launch_vllm_serve

RUNS = 2
_LOAD = ("--dataset-name=random", "--random-input-len=64", "--random-output-len=64", "--num-prompts=16")


def tokens_per_second(url: str, folder: str, seed: int) -> float:
    target = (f"--base-url={url}", f"--model={download(MODEL)}", f"--served-model-name={SERVED_NAME}")
    result = ("--save-result", f"--result-dir={folder}", "--result-filename=result.json")
    command = [VLLM, "bench", "serve", *target, *_LOAD, f"--seed={seed}", "--temperature=0", *result]
    subprocess.run(command, env=os.environ | VLLM_ENVIRONMENT, check=True, capture_output=True)
    figures = json.loads(Path(folder, "result.json").read_text())
    if figures["failed"]:
        raise SystemExit(f"{figures['failed']} requests to {url} failed.")
    return float(figures["output_throughput"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Yard(Path(folder)) as yard:
        theirs, bridge = (
            yard.enter_context(start(yard.folder)) for start in (launch_vllm_serve, launch_bridge)
        )
        ours = yard.frontend(yard.worker(bridge.wait_ready()), python=light_python()).wait_for_workers()
        urls = {"Tokenyard": ours.url, "vllm serve": str(theirs.wait_ready().client.base_url).rstrip("/")}
        rates: dict[str, list[float]] = {name: [] for name in urls}
        for run in range(RUNS):
            for name in list(urls)[:: -1 if run % 2 else 1]:
                rates[name].append(tokens_per_second(urls[name], folder, run))
    rows = [[name, f"{median(r):.1f} ({min(r):.1f}–{max(r):.1f})"] for name, r in rates.items()]
    print(table(["Server", "Output tokens per second"], rows))
