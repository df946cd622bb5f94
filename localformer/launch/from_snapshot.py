"""`python -P SNAPSHOT/localformer/launch/from_snapshot.py -m MODULE ...` runs a module with that copy of the package.

PYTHONPATH would do the same, but it cannot hold a path with a colon.
"""

import runpy
import sys
from pathlib import Path


def python_in(snapshot: Path) -> list[str]:
    """The command that replaces `python` before `-m MODULE`."""
    return [sys.executable, "-u", "-P", str(snapshot / "localformer" / "launch" / Path(__file__).name)]


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    sys.argv[:] = sys.argv[sys.argv.index("-m") + 1 :]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
