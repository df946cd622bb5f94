"""The code and the machine that produced a result."""

import json
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from localformer.user_modules import SNAPSHOT_INDEX

PACKAGES = ("localformer", "torch", "torchvision", "timm", "numpy", "pillow", "hydra-core")


def cores() -> int:
    """The cores that this process may use, which under SLURM are fewer than the node has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor() or platform.machine()


def software() -> dict[str, Any]:
    versions = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    return {"commit": commit(), "versions": {"python": platform.python_version(), **versions}}


def commit() -> str | None:
    """Of the checkout, ending in '-dirty' if its code has changes, or of the git URL that pip installed."""
    if SNAPSHOT_INDEX.exists():
        return json.loads(SNAPSHOT_INDEX.read_bytes())["commit"]
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists():
        try:
            head, changes = (
                subprocess.run(["git", *words], cwd=checkout, capture_output=True, text=True).stdout.strip()
                for words in (["rev-parse", "HEAD"], ["diff", "--name-only", "HEAD", "--", ":!results"])
            )
        except FileNotFoundError:  # compute nodes often have no git
            return None
        return f"{head}-dirty" if changes else head or None
    for found in metadata.distributions(name="localformer"):
        return json.loads(found.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return None
