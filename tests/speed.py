"""Two shortcuts past the seconds that a new process spends importing torch.

The commands that tests start as programs, under torchrun or under SLURM take neither, so the real ways stay tested.
"""

import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

from localformer.launch.jobs import execute
from localformer.launch.local import PRELOADED
from localformer.runs.finding import has_finished_well
from localformer.runs.folder import RunFolder

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload([*PRELOADED, __name__])


class _Rank(_SERVER.Process):
    """Like a spawned rank, it gets its work by pickle and has none of the test's state but the environment."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.environment = dict(os.environ)

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        super().run()


# For `localformer.training.processes`: its ranks are forked from one server, which has imported torch.
FROM_A_SERVER = SimpleNamespace(get_context=lambda method: SimpleNamespace(Process=_Rank))


def run_in_this_process(jobs, snapshot):
    """In place of `run_locally`, where a test is about the runs and not about their processes."""
    ready = (job for job in jobs if job.needs is None or has_finished_well(RunFolder(Path(job.needs))))
    return {job.path: cause for job in ready if (cause := execute(job.configs))}
