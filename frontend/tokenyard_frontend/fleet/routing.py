"""Which worker gets a job."""

from collections.abc import Iterable
from random import random

from tokenyard_frontend.fleet.job import Job
from tokenyard_frontend.fleet.worker import Worker


def choose(workers: Iterable[Worker], job: Job) -> Worker | None:
    """The least busy one with room. Chance breaks ties, so that frontends do not all pick the same."""
    able = (w for w in workers if w.has_room and job.fits(w))
    return min(able, key=lambda w: (w is job.failed_on, job.rank(w), random()), default=None)
