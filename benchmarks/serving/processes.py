"""The processes of one contestant, and what they have cost."""

import http.client
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

# Those whose cost counts. Where there are several, a process is named as in `sidecar.2`.
ROLES = ("frontend", "sidecar", "engine")
_STARTUP_TIMEOUT = 600


def numbered(role: str, number: int) -> str:
    return f"{role}.{number}" if number else role


class Stack:
    def __init__(self, logs: Path, port: int) -> None:
        """The API is on `port`, and the ports after it are free for its parts."""
        self.logs, self.port = logs, port
        # Of all its frontends.
        self.ports = [port]
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        logs.mkdir(parents=True, exist_ok=True)

    def start(self, role: str, command: list[str], env: dict[str, str] | None = None) -> None:
        """In place of any process that has this role."""
        self._stop(role)
        with (self.logs / f"{role}.log").open("wb") as log:
            self._processes[role] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
                start_new_session=True,
            )

    def wait_for(self, path: str, text: str, port: int | None = None, times: int = 1) -> None:
        deadline = time.monotonic() + _STARTUP_TIMEOUT
        while get(port or self.port, path).count(text) < times:
            for role, process in self._processes.items():
                if process.poll() is not None:
                    raise SystemExit(f"The {role} exited: see {self.logs / role}.log")
            if time.monotonic() > deadline:
                raise SystemExit(f"Not ready after {_STARTUP_TIMEOUT} s: see {self.logs}")
            time.sleep(0.5)

    def cpu_seconds(self) -> dict[str, float]:
        """User and system time by role, from each process's nanosecond CPU clock."""
        seconds: dict[str, float] = {}
        for name in self._processes:
            if (role := name.partition(".")[0]) in ROLES:
                spent = sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._tree(name))
                seconds[role] = seconds.get(role, 0) + spent
        return seconds

    def peak_mebibytes(self, *roles: str) -> float:
        trees = (self._tree(role) for role in roles if role in self._processes)
        statuses = "".join(Path(f"/proc/{process.pid}/status").read_text() for t in trees for process in t)
        return sum(map(int, re.findall(r"VmHWM:\s+(\d+) kB", statuses))) / 1024

    def _tree(self, role: str) -> list[psutil.Process]:
        root = psutil.Process(self._processes[role].pid)
        return [root, *root.children(recursive=True)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for role in reversed(self._processes):
            self._stop(role)

    def _stop(self, role: str) -> None:
        if popen := self._processes.get(role):
            with suppress(psutil.NoSuchProcess):
                for process in self._tree(role) if popen.poll() is None else ():
                    process.kill()
            popen.wait()


def get(port: int, path: str) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        return connection.getresponse().read().decode()
    except OSError:
        return ""
    finally:
        connection.close()
