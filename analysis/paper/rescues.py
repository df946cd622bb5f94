"""A rescue: the run that continues from one that diverged or collapsed, and stands in for it."""

from dataclasses import replace
from pathlib import Path

from localformer.config.identity import default_path
from localformer.config.schema import RunConfig
from localformer.runs.finding import has_finished_well, run_path, stored_record
from localformer.runs.folder import RunFolder
from localformer.runs.record import Kind, RunRecord
from localformer.runs.reuse import RESCUED_WITH


def find_rescue(config: RunConfig) -> RunRecord | None:
    """The run's rescue, if it failed or is unfinished: a run in `runs_dir` that continues from it.

    A rescue changes only the keys in RESCUED_WITH. Scores never choose among several rescues: one that has not
    failed comes first, and then the one with the highest learning rate.
    """
    folder, wanted = RunFolder(run_path(config)), RunRecord(config)
    if not folder.path.exists() or has_finished_well(folder):
        return None
    found: list[tuple[bool, float, int, RunRecord]] = []
    for path in sorted(Path(config.runs_dir).glob(str(default_path(config, digest="*")))):
        stored = stored_record(RunFolder(path))
        if stored is None or stored.source("continue_from").parent.name != folder.path.name:
            continue
        if all(each.key in RESCUED_WITH for each in stored.differences(wanted, Kind.SETTING)):
            last = find_rescue(_rescued(config, stored.training)) or stored
            has_failed = RunFolder(run_path(_rescued(config, last.training))).failure.exists()
            found.append((has_failed, -last.training.optimizer.lr, len(found), last))
    return min(found)[-1] if found else None


def rescue_start(config: RunConfig, rescue: RunConfig) -> Path:
    """The checkpoint that `rescue` continues from, in today's `runs_dir`."""
    start = Path(str(rescue.continue_from))
    return run_path(config).parent / start.parent.name / start.name


def _rescued(config: RunConfig, rescue: RunConfig) -> RunConfig:
    """`config` with the checkpoint, the optimizer settings and the precision of `rescue`."""
    return replace(
        config,
        continue_from=str(rescue_start(config, rescue)),
        optimizer=rescue.optimizer,
        train=replace(config.train, precision=rescue.train.precision),
    )
