"""What this machine has. It needs no torch."""

import os
import platform
import re
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")


def cores() -> int:
    """The CPUs that this process may use, which under SLURM are fewer than the node has. Each may be a thread."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_cores() -> int:
    """The cores that those CPUs belong to. Two hardware threads of one core count once."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    siblings = [CPUS / f"cpu{number}/topology/thread_siblings_list" for number in allowed]
    return len({path.read_text() for path in siblings if path.exists()}) or cores()


def memory() -> int:
    """In bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor() or platform.machine()
