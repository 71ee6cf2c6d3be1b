"""The deployment of the soak, and the faults that it suffers. Each returns when all workers are back."""

import random
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tests.support.engines import launch_mock
from tests.support.frontends import light_python
from tests.support.processes import eventually
from tests.support.sidecars import Sidecar

_ROLES = ("decode", "decode", "decode", "prefill")
_DECODERS = (0, 1, 2)
_PREFILL = 3
# Few enough for requests to queue, and for the frontends to compete for credit.
_RUNNING = 16
# Half of the freezes last until the frontends have given the worker up, which takes them about 4 s.
_FREEZE_SECONDS = (1.0, 5.0)


class Deployment:
    """Two frontends, three decoding workers and a prefill worker."""

    def __init__(self, yard: Any, chance: random.Random) -> None:
        self._yard = yard
        self._chance = chance
        self.workers = [
            yard.mock_worker(*_flags(role), sidecar={"pool": "prefill" if role == "prefill" else "workers"})
            for role in _ROLES
        ]
        options = {"python": light_python(), "worker_silence": 3.5, "wait_for_worker": 120}
        self.frontends = [yard.frontend(*self.workers, **options) for _ in range(2)]
        self.wait_until_whole()

    def faults(self) -> dict[str, tuple[int, Callable[[], None]]]:
        """By name: how many of every 20 faults are of this kind, and how to cause one."""
        decoder = partial(self._chance.choice, _DECODERS)
        return {
            "An engine is killed": (7, lambda: self._kill_engines(decoder())),
            "All engines are killed at once": (2, lambda: self._kill_engines(*_DECODERS, _PREFILL)),
            "The prefill engine is killed": (2, lambda: self._kill_engines(_PREFILL)),
            "A sidecar is killed": (4, lambda: self._kill_sidecar(self._chance.randrange(len(_ROLES)))),
            "An engine freezes": (1, lambda: self._freeze(self.workers[decoder()].engine.process)),
            "All engines freeze at once": (
                1,
                lambda: self._freeze(*(w.engine.process for w in self.workers)),
            ),
            "The prefill engine freezes": (1, lambda: self._freeze(self.workers[_PREFILL].engine.process)),
            "A sidecar freezes": (1, lambda: self._freeze(self._chance.choice(self.workers))),
            "A frontend freezes": (1, lambda: self._freeze(self._chance.choice(self.frontends))),
        }

    def wait_until_whole(self) -> None:
        for frontend in self.frontends:
            frontend.wait_for_workers()

    def wait_until_idle(self) -> None:
        """Fails if anything is left behind."""

        def is_idle() -> bool:
            reports = [frontend.report() for frontend in self.frontends]
            engines = [worker.engine.activity() for worker in self.workers]
            held = any(report.running or report.queued or any(report.legs.values()) for report in reports)
            return not held and not any(engine.running or engine.waiting for engine in engines)

        eventually(is_idle)

    def _kill_engines(self, *places: int) -> None:
        for at in places:
            self.workers[at].engine.process.signal_all(signal.SIGKILL)
        for at in places:
            worker = self.workers[at]
            worker.engine.kill()
            engine = launch_mock(self._yard.folder, *_flags(_ROLES[at]), listen=worker.engine.address)
            worker.engine = self._yard.enter_context(engine)
        for at in places:
            self.workers[at].engine.wait_ready()

    def _kill_sidecar(self, at: int) -> None:
        old = self.workers[at]
        old.kill()
        kept = {
            name: getattr(old.options, name) for name in ("engine_server", "pool", "link_port", "pipe_port")
        }
        new = self._yard.enter_context(Sidecar(self._yard.folder, old.engine.address, **kept))
        new.engine = old.engine
        self.workers[at] = new.wait_for()

    def _freeze(self, *processes: Any) -> None:
        for process in processes:
            process.signal_all(signal.SIGSTOP)
        time.sleep(self._chance.choice(_FREEZE_SECONDS))
        for process in processes:
            process.signal_all(signal.SIGCONT)


def _flags(role: str) -> tuple[str, ...]:
    return f"--role={role}", f"--max-num-seqs={_RUNNING}"
