"""A network namespace with nothing but loopback. Dynamo's sidecar listens on every address it has."""

import fcntl
import os
import socket
import struct
import sys
from typing import NoReturn

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolated(module: str, *arguments: str) -> list[str]:
    """The command that runs a module in a new namespace. It needs no root."""
    return ["unshare", "--net", "--map-root-user", sys.executable, "-m", module, *arguments]


def enter(module: str, *arguments: str) -> NoReturn:
    command = isolated(module, *arguments)
    os.execvp(command[0], command)


def raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
