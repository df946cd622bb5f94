"""`again=true`: making a run anew under today's code, and keeping the earlier run beside it."""

import glob
import logging
import time
from itertools import count
from pathlib import Path

from localformer.config.identity import source_weights
from localformer.config.schema import JobConfig, RunConfig
from localformer.errors import UserError, require
from localformer.runs.checkpoints import read_description
from localformer.runs.folder import RunFolder
from localformer.runs.orders import changed_orders
from localformer.runs.record import Facts, Kind, RunRecord
from localformer.runs.source import Snapshot
from localformer.runs.versions import Version, other_code
from localformer.user_modules import import_modules

log = logging.getLogger(__name__)
KEPT = "-earlier"  # then a number, after the name of a run that has made way
WAIT_SECONDS = 120  # for the first process to move the folder


def differs_from_today(config: JobConfig, folder: RunFolder, snapshot: Snapshot) -> str | None:
    """How the stored run was made otherwise than `config` would make it now. This may import the user's modules."""
    if changed := other_code(folder.read_version(), Version.of(snapshot.source(config))):
        return f"It was made by earlier code. What differs: {changed}."
    result = folder.read_result()
    facts = result.facts if result else Facts.read(read_description(folder.checkpoint))
    if facts.differences(Facts.of(config, hash_public_weights=False), Kind.WEIGHTS):
        return "It was made from other weights than its source now holds."
    if config.imports and facts.orders:  # a change to a built-in curve is a change of the code
        import_modules(config.imports)
        if orders := changed_orders(facts.orders):
            return f"It read another order than today's: {', '.join(orders)}."
    return None


def reason_to_redo(config: JobConfig, folder: RunFolder, snapshot: Snapshot) -> str | None:
    """Why the stored run must make way for this job. An evaluation is quick, so it needs no `again=true`."""
    if not (folder.has_work() and (config.again or not isinstance(config, RunConfig))):
        return None
    stored = folder.read_record()
    if stored is None or stored.differences(
        RunRecord(config), Kind.SETTING
    ):  # the job will refuse that folder
        return None
    if any(path.is_relative_to(folder.path) for path in source_weights(config)):
        return None
    return differs_from_today(config, folder, snapshot)


def make_way(config: JobConfig, folder: RunFolder, is_first_process: bool) -> None:
    """Set the stored run aside, if this job is to make it anew. All the job's processes call this."""
    snapshot, deadline = Snapshot(), time.monotonic() + WAIT_SECONDS
    if is_first_process and (reason := reason_to_redo(config, folder, snapshot)):
        log.info(f"The earlier run is kept as {set_aside(folder)}. {reason}")
    while not is_first_process and time.monotonic() < deadline and reason_to_redo(config, folder, snapshot):
        time.sleep(0.5)


def set_aside(folder: RunFolder) -> Path:
    """Move the run to the next free name beside its own, and return that."""
    require(
        not folder.is_claimed(),
        f"{folder.path} is being trained by another process. Wait for it, or stop it.",
    )
    names = (folder.path.with_name(f"{folder.path.name}{KEPT}{number}") for number in count(1))
    try:
        return folder.path.rename(next(path for path in names if not path.exists()))
    except OSError as error:
        raise UserError(
            f"Cannot move {folder.path} aside: {error.strerror}. Choose another run_dir."
        ) from error


def with_earlier_runs(path: Path) -> list[Path]:
    """The folder `path`, and then the runs that have made way for it."""
    return [path, *sorted(path.parent.glob(f"{glob.escape(path.name)}{KEPT}[0-9]*"))]
