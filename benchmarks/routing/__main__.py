"""Chats on mock workers: routed by two frontends, sent round robin, and on one cache of the same size."""

from benchmarks.routing import chats, cost
from benchmarks.serving.report import table

if __name__ == "__main__":
    rows = [
        [start, name, *chats.measure(name, stagger).cells()]
        for start, stagger in chats.STARTS.items()
        for name in chats.SETUPS
    ]
    header = [
        "Start",
        "Setup",
        "Prefix hit rate",
        "Busiest worker, of the mean",
        "First token: mean, median, ms",
    ]
    print(table(header, rows), end="\n\n")
    print(table(["Prompt tokens", "Choosing among 100 workers, µs", "Sidecar's KV events, µs"], cost.rows()))
