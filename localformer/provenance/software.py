"""The versions of the libraries, and the commit, that a result records."""

import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from localformer.files import Json
from localformer.user_modules import SNAPSHOT_INDEX

PACKAGES = ("localformer", "torch", "torchvision", "timm", "numpy", "pillow", "hydra-core", "transformers")


def software() -> Json:
    versions = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    return {"commit": commit(), "versions": {"python": platform.python_version(), **versions}}


def commit() -> str | None:
    """The commit of the checkout ('-dirty' if its code has changes), or of the git URL that pip installed."""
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
