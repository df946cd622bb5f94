"""What surrounds every job: its folder's lock, its log, the user's modules, and the stop signals."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from localformer.config.schema import JobConfig
from localformer.launch.nodes import is_first_process
from localformer.runs.folder import RunFolder
from localformer.runs.logs import logging_to
from localformer.runs.reuse import check_owner
from localformer.runs.source import Snapshot
from localformer.training.stopping import StopFlag, Stopped, exit_after
from localformer.user_modules import import_modules


@contextmanager
def holding(config: JobConfig, folder: RunFolder) -> Iterator[StopFlag]:
    """Be the only job in `folder`. A stop signal ends the process: at once, until the ranks are launched."""
    is_first, stop, source = is_first_process(), StopFlag(), Snapshot().source(config)
    if is_first:
        folder.check_is_ours(config.overwrite)
    try:
        with folder.claim(source.code) if is_first else nullcontext(), stop.listening(patient=False):
            check_owner(folder, config, source)
            with logging_to(folder.log, is_first):
                import_modules(config.imports)
                yield stop
    except Stopped as stopped:
        exit_after(stopped)
