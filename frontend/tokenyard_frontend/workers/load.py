"""The work at one worker, in the unit that routing compares: prompt tokens to compute."""

from dataclasses import dataclass

TOKENS_PER_REQUEST = 128
# Prompts that are computed together wait for each other. Their chats then stay in step, and meet again.
BACKLOG_WEIGHT = 2


@dataclass(slots=True)
class Load:
    # This frontend's, and those of others at the worker's last report.
    requests: int = 0
    cost: int = 0

    def add(self, requests: int = 0, backlog: int = 0) -> None:
        """`backlog` is the uncached tokens of this frontend's prompts that have had no answer yet."""
        self.requests += requests
        self.cost += requests * TOKENS_PER_REQUEST + backlog * BACKLOG_WEIGHT
