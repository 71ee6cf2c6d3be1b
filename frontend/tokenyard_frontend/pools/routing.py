"""Which worker gets a job: the one where its uncached tokens and the work already there cost least."""

from collections.abc import Iterable
from operator import attrgetter
from random import randrange

from tokenyard_frontend.pools.job import Job
from tokenyard_frontend.workers.load import Load
from tokenyard_frontend.workers.worker import Worker

# However much it has cached, no worker gets further ahead of the least busy one than this, plus half of
# that one's requests. So a long prefix that everyone shares spreads.
MOST_LEAD = 16

by_cost = attrgetter("load.cost")


def choose(workers: list[Worker], job: Job) -> tuple[Worker | None, int]:
    """Also gives how much of the prompt it is known to have cached."""
    if len(workers) < 2:
        return _first_able(workers, job), 0
    if job.home and (home := job.home.worker) in workers and home is not job.failed_on and job.fits(home):
        return home if home.room else None, job.tracked_prompt
    # Chance breaks ties, so that frontends do not all pick the same.
    split = randrange(len(workers))
    ranked = sorted(workers[split:] + workers[:split], key=by_cost)
    if job.failed_on and job.failed_on in ranked:
        ranked.remove(job.failed_on)
        return _first_able([*ranked, job.failed_on], job), 0
    if (best := _first_able(ranked, job)) is None:
        return None, 0
    least, cached, gain = best.load, 0, 0
    for tokens, holders in job.hits(ranked):
        if tokens <= gain:
            break
        worker = _first_able((w for w in ranked if w.bit & holders), job)
        if worker and (saved := _saving(tokens, worker.load, least)) > gain:
            best, cached, gain = worker, tokens, saved
    return best, cached


def _saving(cached: int, load: Load, least: Load) -> int:
    too_far = load.requests - least.requests > MOST_LEAD + least.requests // 2
    return 0 if too_far else cached - (load.cost - least.cost)


def _first_able(workers: Iterable[Worker], job: Job) -> Worker | None:
    for worker in workers:
        if worker.room and job.fits(worker):
            return worker
    return None
