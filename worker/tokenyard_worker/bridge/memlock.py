"""RDMA pins the memory that it transfers. Where that is limited, its errors do not name the limit."""

import logging
import re
import resource
from pathlib import Path

log = logging.getLogger(__name__)

_CAP_IPC_LOCK = 1 << 14


def log_memlock_limit() -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    (effective,) = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    exempt = bool(int(effective, 16) & _CAP_IPC_LOCK)
    facts = {"memlock": "unlimited" if limit == resource.RLIM_INFINITY else limit, "ipc_lock": exempt}
    if Path("/dev/infiniband").exists() and limit != resource.RLIM_INFINITY and not exempt:
        log.warning("RDMA can pin only as much memory as the memlock limit allows", extra=facts)
    else:
        log.info("The limit on locked memory", extra=facts)
