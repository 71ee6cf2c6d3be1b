"""Ends what a process leaves behind, as the end of a container would.

A reaper is a small process that reads a session's id from a pipe, waits for the pipe to close, and kills
that session. The pipe also closes if we are killed, so nothing outlives us, not even an engine's children.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def guarding() -> Iterator[Callable[[int], None]]:
    """Call the value with a session's id. That session is killed when the context ends."""
    command = [sys.executable, "-I", "-S", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as reaper:
        yield lambda session: print(session, file=reaper.stdin, flush=True)


def _kill_session(session: int) -> None:
    with suppress(OSError):
        os.killpg(session, signal.SIGKILL)
    # vllm-rs gives its engine a process group of its own.
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getsid(int(folder.name)) == session:
                os.killpg(os.getpgid(int(folder.name)), signal.SIGKILL)


if __name__ == "__main__":
    for word in sys.stdin.read().split():
        _kill_session(int(word))
