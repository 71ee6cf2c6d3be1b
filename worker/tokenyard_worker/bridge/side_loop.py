"""A second event loop, for work that grows with a request: parsing, validating, rendering, building replies.

On the bridge's own loop, a long chat would hold up every stream. Here it takes turns with them.
"""

import asyncio
import sys
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

Result = TypeVar("Result")
# A step gives the interpreter up at each system call, and each time waits this long to get it back.
_SWITCH_SECONDS = 0.001


def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Result]) -> asyncio.Future[Result]:
    """From any loop. The work has the caller's context, and cancelling the future cancels it."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def start_side_loop() -> asyncio.AbstractEventLoop:
    sys.setswitchinterval(_SWITCH_SECONDS)
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="side loop", daemon=True).start()
    return loop
