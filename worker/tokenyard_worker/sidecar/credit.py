"""Shares a worker's slots among its frontends, so that work waits in their queues and not in the engine.

Each frontend says what it holds and what waits (`Demand`), and is told how much it may hold (`Grant`).
Slots that nobody needs are spread evenly, so a request for an idle worker waits for no message. When they
are too few, the most urgent work gets them, and frontends of equal urgency get equal shares.

A slot is never granted twice. One that is taken from a frontend goes to another only after the first has
confirmed the lower grant, and has reported that the work in it has ended. No I/O, and the clock is passed in.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from tokenyard_api.stubs.link_pb2 import Demand, Grant

# Seconds without a report after which a frontend is taken to be frozen, and its slots go to the others.
_SILENCE = 3.0
# Seconds in a turn. Within one, the odd slot stays where it is.
_TURN = 1.0


@dataclass(eq=False)
class Account:
    """One frontend's share."""

    send: Callable[[Grant], None]
    demand: Demand = field(default_factory=Demand)
    grant: Grant = field(default_factory=Grant)
    # The most that it may be holding now.
    claimed: int = 0
    heard_at: float = 0.0
    # The last turn in which it held a slot. With more frontends than slots, this decides who is next.
    served_in: float = -1.0

    @property
    def wanted(self) -> int:
        return self.demand.held + self.demand.waiting


class Ledger:
    """The accounts of all frontends that have sent a `Demand`."""

    def __init__(self, slots: Callable[[], int], clock: Callable[[], float]) -> None:
        self._slots = slots
        self._clock = clock
        self._accounts: dict[Account, None] = {}
        self._balanced_at = 0.0

    def report(self, account: Account, demand: Demand) -> None:
        is_news = account not in self._accounts or demand != account.demand
        self._accounts[account] = None
        account.demand = demand
        account.heard_at = self._clock()
        if demand.held:
            account.served_in = account.heard_at // _TURN
        if demand.serial == account.grant.serial:
            account.claimed = max(account.grant.slots, demand.held)
        if is_news or account.heard_at - self._balanced_at >= _TURN:
            self._balance()

    def close(self, account: Account) -> None:
        if account in self._accounts:
            del self._accounts[account]
            self._balance()

    def _balance(self) -> None:
        self._balanced_at = self._clock()
        total = self._slots()
        newest = max((account.heard_at for account in self._accounts), default=0.0)
        live = [account for account in self._accounts if newest - account.heard_at < _SILENCE]
        live.sort(key=lambda account: (account.demand.priority, account.served_in))
        shares = _shares(live, total)
        unclaimed = total - sum(account.claimed for account in live)
        for account in [*live, *(self._accounts.keys() - shares.keys())]:
            slots = min(shares.get(account, 0), account.claimed + max(0, unclaimed))
            if slots > account.claimed:
                unclaimed -= slots - account.claimed
                account.claimed = slots
            serial = account.grant.serial + (slots < account.grant.slots)
            grant = Grant(serial=serial % 2**32, slots=slots, shared=len(self._accounts) > 1)
            if grant != account.grant:
                account.grant = grant
                account.send(grant)


def _shares(accounts: list[Account], total: int) -> dict[Account, int]:
    """`accounts` are in the order of their urgency."""
    spare = total - sum(account.wanted for account in accounts)
    if spare < 0:
        return _shares_of_too_few(accounts, total)
    if not accounts:
        return {}
    each, rest = divmod(spare, len(accounts))
    # Grants that still leave everyone half of an even share to spare are not worth a message.
    all_granted = sum(account.grant.slots for account in accounts) == total
    if all_granted and all(2 * (account.grant.slots - account.wanted) >= each for account in accounts):
        return {account: account.grant.slots for account in accounts}
    latest_first = sorted(accounts, key=lambda account: -account.served_in)
    return {account: account.wanted + each + (at < rest) for at, account in enumerate(latest_first)}


def _shares_of_too_few(accounts: list[Account], total: int) -> dict[Account, int]:
    shares = {}
    for _, group in groupby(accounts, key=lambda account: account.demand.priority):
        peers = list(group)
        # The highest equal share that the slots allow. Whoever wants less leaves the rest to the others.
        level = total
        left = total
        for at, wanted in enumerate(sorted(account.wanted for account in peers)):
            if wanted > left // (len(peers) - at):
                level = left // (len(peers) - at)
                break
            left -= wanted
        total -= sum(min(account.wanted, level) for account in peers)
        for account in peers:
            extra = int(total > 0 and account.wanted > level)
            shares[account] = min(account.wanted, level) + extra
            total -= extra
    return shares
