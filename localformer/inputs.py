"""Would a finished run's settings give the same run today? Commands, tables and comparisons all ask here."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from localformer.config.identity import OWN_DATA
from localformer.config.schema import ClassificationConfig, RunConfig, SegmentationConfig
from localformer.errors import UserError
from localformer.files import Json
from localformer.provenance.source import Snapshot
from localformer.runs.decision import StoredRun
from localformer.runs.finding import resumed_folder
from localformer.runs.folder import RunFolder
from localformer.runs.formats import read_stored
from localformer.runs.metrics import logging_to
from localformer.runs.record import Difference, Facts, Outdated, RunRecord
from localformer.runs.reuse import CHANGES_A_RESULT

if TYPE_CHECKING:
    from localformer.data.trained_on import Data

Summaries = dict[str, Json]  # of the datasets that are open already, by their settings


def open_data(config: RunConfig, folder: RunFolder) -> "Data":
    if isinstance(config, SegmentationConfig):
        from localformer.data.pairs import open_pairs

        return open_pairs(config.dataset)
    from localformer.data.datasets import open_dataset

    assert isinstance(config, ClassificationConfig)
    path = resumed_folder(config, folder).image_digests
    stored = read_stored(path, "Delete it, and repeat the command.") if config.dataset.skip else None
    return open_dataset(config.dataset, config.runs_dir, stored and stored.get("files"))


def changed_inputs(
    config: RunConfig, folder: RunFolder, result: RunRecord, summaries: Summaries | None = None
) -> list[Difference]:
    """How the images and the weights that the settings point to differ from those of the finished run."""
    root, key, summaries = config.dataset.root, repr(config.dataset), {} if summaries is None else summaries
    is_data_gone = config.dataset.name not in OWN_DATA and not (root and Path(root).is_dir())
    if key not in summaries and not (is_data_gone and root == result.config.dataset.root):
        summaries[key] = open_data(config, folder).summary()
    return result.differences(RunRecord(config, Facts.of(config, summaries.get(key))), *CHANGES_A_RESULT)


class Today:
    """Marks the results that the same command would not report as current. It reads the code and each dataset once."""

    def __init__(self) -> None:
        self.snapshot, self.summaries = Snapshot(), Summaries()

    def changed_inputs(self, result: RunRecord, config: RunConfig) -> list[Difference]:
        """Empty if the images are not on this machine, since a table does not need them."""
        if result.folder is None or ((root := config.dataset.root) and not any(Path(root).glob("[!.]*"))):
            return []
        with logging_to(is_main_rank=False):
            return changed_inputs(config, RunFolder(result.folder), result, self.summaries)

    def marked(self, result: RunRecord, config: RunConfig | None = None) -> RunRecord:
        """`config` is that of the user's command. Without it the run's own counts, whose modules are never imported."""
        if result.folder is None or not isinstance(result.config, RunConfig):
            return result
        settings = config or result.config
        stored = StoredRun(settings, RunFolder(result.folder), self.snapshot, may_import=config is not None)
        with suppress(UserError):  # the run's modules may not be on this machine
            if reason := stored.difference_from_today:
                note = f"{reason} To train it anew, add again=true."
                return replace(result, outdated=Outdated("outdated", note))
        try:
            changed = "; ".join(map(str, self.changed_inputs(result, settings)[:2]))
        except UserError as error:
            changed = str(error).splitlines()[0]
        note = f"Its images or initial weights are no longer as they were ({changed})."
        return replace(result, outdated=Outdated("inputs changed", note)) if changed else result
