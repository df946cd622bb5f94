"""Where torchrun or srun has placed this process."""

import os
import subprocess
from typing import NamedTuple


class GivenRank(NamedTuple):
    rank: int
    world: int
    local_rank: int
    on_this_node: int


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))


def given_rank() -> GivenRank | None:
    """The rank that torchrun or srun assigned. None with one SLURM task per node: that task spawns the ranks."""
    if under_torchrun():
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return GivenRank(*(int(os.environ[name]) for name in names))
    if (tasks := _step_size("TASKS")) <= _step_size("NODES"):
        return None
    here = len(os.environ["SLURM_GTIDS"].split(","))
    return GivenRank(int(os.environ["SLURM_PROCID"]), tasks, int(os.environ["SLURM_LOCALID"]), here)


def slurm_node() -> tuple[int, int]:
    """(this node's number, the number of nodes) of an `srun` step."""
    nodes = _step_size("NODES")
    return (int(os.environ["SLURM_NODEID"]), nodes) if nodes > 1 else (0, 1)


def _step_size(unit: str) -> int:
    """In a shell from `srun --pty`, only the first task runs what the user types."""
    return 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get(f"SLURM_STEP_NUM_{unit}", 1))


def is_first_process() -> bool:
    """Whether this process owns the run's folder, of all the processes that run the same command together."""
    given = given_rank()
    return (slurm_node()[0] if given is None else given.rank) == 0


def slurm_address() -> tuple[str, int]:
    """The step's first node, and a port below the ephemeral range that all of its tasks can work out."""
    if not (host := os.environ.get("MASTER_ADDR")):
        first = _ask("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"])
        # The node's name may not resolve, so SLURM is asked for its address.
        host = _ask("sinfo", "--noheader", "--all", f"--nodes={first}", "--format=%o")
    number = 101 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
    return host, int(os.environ.get("MASTER_PORT") or 20000 + number % 10000)


def _ask(*command: str) -> str:
    return subprocess.check_output(command, text=True).split()[0]
