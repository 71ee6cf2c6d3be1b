"""Finds workers through DNS alone, so that serving goes on without the operator or the API server."""

import asyncio
import socket

_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)


async def resolve(target: str) -> set[str] | None:
    """The addresses behind HOST:PORT, or None if DNS does not answer."""
    host, _, port = target.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        # A headless Service without pods does not exist in DNS.
        return set() if error.errno in _NO_SUCH_NAME else None
    except OSError:  # such as too many open files
        return None
    hosts = {str(address[0]) for *_, address in found}
    # A pod in both IP families is one worker.
    return {f"{ip}:{port}" for ip in hosts if ":" not in ip} or {f"[{ip}]:{port}" for ip in hosts}
