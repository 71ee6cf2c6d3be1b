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
from tests.support.tls import new_identity, write_identity
from tests.support.vllm_serve import VLLM, launch_vllm_serve

RUNS, PROMPTS, TOKENS = 5, 16, 64
_LOAD = (
    "--dataset-name=random",
    f"--num-prompts={PROMPTS}",
    f"--random-input-len={TOKENS}",
    f"--random-output-len={TOKENS}",
    "--ignore-eos",
)


def tokens_per_second(url: str, folder: str, seed: int) -> float:
    target = (f"--base-url={url}", f"--model={download(MODEL)}", f"--served-model-name={SERVED_NAME}")
    result = ("--save-result", f"--result-dir={folder}", "--result-filename=result.json")
    command = [VLLM, "bench", "serve", *target, *_LOAD, f"--seed={seed}", "--temperature=0", *result]
    ran = subprocess.run(
        command, env=os.environ | VLLM_ENVIRONMENT, capture_output=True, text=True, check=False
    )
    if ran.returncode:
        raise SystemExit(f"`vllm bench serve` failed:\n{ran.stdout}{ran.stderr}")
    figures = json.loads(Path(folder, "result.json").read_text())
    if figures["failed"] or figures["total_output_tokens"] != PROMPTS * TOKENS:
        raise SystemExit(
            f"{url} failed {figures['failed']} requests, and gave {figures['total_output_tokens']} tokens."
        )
    return float(figures["output_throughput"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Yard(Path(folder)) as yard:
        theirs, bridge = (
            yard.enter_context(start(yard.folder)) for start in (launch_vllm_serve, launch_bridge)
        )
        tls = write_identity(yard.folder / "link", new_identity())
        worker = yard.worker(bridge.wait_ready(), link_tls=tls)
        ours = yard.frontend(worker, python=light_python(), link_tls=tls).wait_for_workers()
        urls = {"Tokenyard": ours.url, "vllm serve": str(theirs.wait_ready().client.base_url).rstrip("/")}
        rates: dict[str, list[float]] = {name: [] for name in urls}
        for url in urls.values():
            tokens_per_second(url, folder, seed=RUNS)  # A warm-up, whose prompts do not come again.
        for run in range(RUNS):
            for name in list(urls)[:: -1 if run % 2 else 1]:
                rates[name].append(tokens_per_second(urls[name], folder, run))
    rows = [[name, f"{median(r):.1f} ({min(r):.1f}–{max(r):.1f})"] for name, r in rates.items()]
    print(table(["Server", "Output tokens per second"], rows))
    print(f"\nRatio: {median(rates['Tokenyard']) / median(rates['vllm serve']):.2f}")
