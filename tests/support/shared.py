"""Costly things that a module's tests share, although some of those tests destroy them."""

from contextlib import ExitStack

import pytest


class Shared(ExitStack):
    """After a test that has ended it, the next one gets it started anew. So tests may run in any order."""

    def __init__(self, start):
        """`start` gives a context manager."""
        super().__init__()
        self._start = start
        self._running = None

    def get(self):
        if self._running is None:
            self._running = self.enter_context(self._start())
        return self._running

    def end(self):
        self._running = None
        self.close()


@pytest.fixture
def last_use(shared):
    """For a test that destroys what its module's fixture `shared` holds."""
    yield
    shared.end()
