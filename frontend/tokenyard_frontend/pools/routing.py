"""Which worker gets a piece of work: the one where its uncached tokens and the work there cost least."""

from operator import attrgetter
from random import randrange
from typing import NamedTuple

from tokenyard_frontend.pools.tickets import Ticket
from tokenyard_frontend.workers.slots import Load
from tokenyard_frontend.workers.worker import Worker

# However much it has cached, no worker gets further ahead of the least busy one than this, plus half of
# that one's requests. So a long prefix that everyone shares spreads.
MOST_LEAD = 16

_by_cost = attrgetter("load.cost")


class Route(NamedTuple):
    """A chosen worker, and how much of the prompt it is known to have cached."""

    worker: Worker
    cached_tokens: int = 0


def choose(workers: list[Worker], ticket: Ticket) -> Route | None:
    """Chooses among those of `workers` that can start the work now."""
    if len(workers) == 1:
        return Route(workers[0]) if _can_start(workers[0], ticket) else None
    # Chance breaks ties, so that frontends do not all pick the same.
    split = randrange(len(workers) or 1)
    ranked = sorted(workers[split:] + workers[:split], key=_by_cost)
    if ticket.avoid in ranked:
        ranked.sort(key=lambda worker: worker is ticket.avoid)
    idlest = next((worker for worker in ranked if _can_start(worker, ticket)), None)
    if idlest is None:
        return None
    best = Route(idlest)
    if ticket.avoid:
        return best
    gain = 0
    for tokens, holders in ticket.hits(ranked):
        if tokens <= gain:
            break
        holder = next((w for w in ranked if w.bit & holders and _can_start(w, ticket)), None)
        if holder and (saved := _saving(tokens, holder.load, idlest.load)) > gain:
            best = Route(holder, tokens)
            gain = saved
    return best


def _saving(cached: int, load: Load, least: Load) -> int:
    too_far = load.requests - least.requests > MOST_LEAD + least.requests // 2
    return 0 if too_far else cached - (load.cost - least.cost)


def _can_start(worker: Worker, ticket: Ticket) -> bool:
    if not worker.free_slots or not ticket.requirement.fits(worker):
        return False
    return not ticket.suspicion or worker.slots.admits(ticket.order.arrival, ticket.suspicion)
