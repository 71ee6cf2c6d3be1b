"""The longest pause in any stream when a mock worker is lost, for each way of losing it."""

import asyncio
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.serving.report import table
from tests.support.chaos import Chaos
from tests.support.frontends import Yard

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Yard(Path(folder)) as yard:
        chaos = Chaos(yard, seed=2)
        asyncio.run(chaos.run(10_000, concurrency=24))
    if chaos.wrong:
        raise SystemExit(f"{len(chaos.wrong)} replies were wrong, such as {chaos.wrong[0]}")
    rows = [
        [fault, str(len(pauses)), f"{median(pauses) * 1e3:,.0f}", f"{max(pauses) * 1e3:,.0f}"]
        for fault, pauses in chaos.pauses.items()
    ]
    print(table(["Fault", "Times", "Longest pause: median, ms", "Worst, ms"], rows))
