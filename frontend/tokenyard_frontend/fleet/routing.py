"""Which worker gets a job: the one where it costs least, counting uncached tokens and running requests."""

from collections.abc import Iterable
from operator import attrgetter
from random import randrange

from tokenyard_frontend.fleet.job import Job
from tokenyard_frontend.fleet.worker import Worker

# One more request on a worker counts like so many tokens that it would have to compute.
TOKENS_PER_REQUEST = 128
# However much it has cached, no worker gets further ahead of the least busy one than this, plus half of
# that one's load. So a long prefix that everyone shares spreads.
MOST_LEAD = 16

by_load = attrgetter("load")


def choose(workers: list[Worker], job: Job) -> Worker | None:
    if len(workers) < 2:
        return _first_able(workers, job)
    if job.home and (home := job.home.worker) in workers and home is not job.failed_on and job.fits(home):
        return home if home.room else None
    # Chance breaks ties, so that frontends do not all pick the same.
    split = randrange(len(workers))
    ranked = sorted(workers[split:] + workers[:split], key=by_load)
    if job.failed_on and job.failed_on in ranked:
        ranked.remove(job.failed_on)
        return _first_able([*ranked, job.failed_on], job)
    if (idlest := _first_able(ranked, job)) is None:
        return None
    best, gain, least = idlest, 0, idlest.load
    for tokens, holders in job.hits(ranked):
        if tokens <= gain:
            break
        worker = _first_able((w for w in ranked if w.bit & holders), job)
        if worker and (lead := worker.load - least) <= MOST_LEAD + least // 2:
            best, gain = max((best, gain), (worker, tokens - lead * TOKENS_PER_REQUEST), key=lambda w: w[1])
    return best


def _first_able(workers: Iterable[Worker], job: Job) -> Worker | None:
    for worker in workers:
        if worker.room and job.fits(worker):
            return worker
    return None
