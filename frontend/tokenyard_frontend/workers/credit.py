"""Tells a worker what this frontend would like to send there, and takes the slots that it grants.

The sidecar's `credit.py` is the other end. Slots are granted ahead of need, so a request that finds one
free waits for no message.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, NoReturn

from tokenyard_api.stubs.link_pb2 import Demand, Grant
from tokenyard_frontend.workers.slots import Slots

# The least and the most seconds between two reports.
_SHORTEST_GAP = 0.02
_LONGEST_GAP = 1.0


class Waiting(NamedTuple):
    """The queued work that one worker could take."""

    number: int = 0
    # Of the most urgent.
    priority: int = 0


class Credit:
    """This frontend's account with one worker, for as long as one link lasts."""

    def __init__(self, slots: Slots, waiting: Callable[[], Waiting], on_room: Callable[[], None]) -> None:
        self._slots = slots
        self._waiting = waiting
        self._on_room = on_room
        self._grant = Grant()
        self._due = asyncio.Event()

    def take(self, grant: Grant) -> None:
        self._grant = grant
        self._slots.limit = grant.slots
        self._due.set()
        self._on_room()

    def demand_changed(self) -> None:
        """A frontend that has the worker to itself, or half of its share free, has no need to hurry."""
        if self._grant.shared and 2 * len(self._slots.held) >= self._slots.limit:
            self._due.set()

    async def keep_reporting(self, send: Callable[[Demand], None]) -> NoReturn:
        last = None
        sent_at = 0.0
        while True:
            self._due.clear()
            waiting = self._waiting()
            demand = Demand(
                serial=self._grant.serial,
                held=len(self._slots.held),
                waiting=waiting.number,
                priority=waiting.priority,
            )
            if demand != last or monotonic() - sent_at > _LONGEST_GAP / 2:
                send(demand)
                last = demand
                sent_at = monotonic()
            await asyncio.sleep(_SHORTEST_GAP)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GAP / 2):
                    await self._due.wait()
