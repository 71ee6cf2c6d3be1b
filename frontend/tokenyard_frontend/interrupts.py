"""A block of code that another task can end with an error of its choice."""

import asyncio
from types import TracebackType
from typing import Any, Self


class Interruptible:
    """Works as `asyncio.timeout` does: it cancels the task in the block, and raises at the block's end."""

    __slots__ = ("_error", "_task")

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._error: Exception | None = None

    @property
    def interrupted(self) -> bool:
        return self._error is not None

    def interrupt(self, error: Exception) -> None:
        """Only the first error counts. Before the block has begun, it is raised at the start."""
        if self._error is None:
            self._error = error
            if self._task:
                self._task.cancel()

    def release(self, error: BaseException | None) -> None:
        """Gives back what the block held. `error` is what ended the block."""

    def __enter__(self) -> Self:
        if self._error:
            self.release(self._error)
            raise self._error
        self._task = asyncio.current_task()
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        task = self._task
        self._task = None
        # If something else has cancelled the task as well, that stands.
        if self._error and task and task.uncancel() == 0 and isinstance(error, asyncio.CancelledError):
            self.release(self._error)
            raise self._error from None
        self.release(error)
