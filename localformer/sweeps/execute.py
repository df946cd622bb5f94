"""Carrying out one job in this process, whatever its task."""

import sys
import traceback
from contextlib import suppress
from functools import partial

from localformer.config.identity import run_path
from localformer.config.schema import ClassificationConfig, ExtrapolationConfig, JobConfig, SegmentationConfig
from localformer.errors import UserError
from localformer.runs.folder import RunFolder


def execute(config: JobConfig) -> None:
    if isinstance(config, ExtrapolationConfig):
        from localformer.classification.extrapolation import extrapolate

        extrapolate(config)
    elif isinstance(config, ClassificationConfig):
        from localformer.data.datasets import open_dataset
        from localformer.training.job import train

        open_data = partial(open_dataset, config.dataset.name, config.dataset.root)
        train(config, open_data, "localformer.classification.task:Classification")
    elif isinstance(config, SegmentationConfig):
        from localformer.data.pairs import open_pairs
        from localformer.training.job import train

        train(config, partial(open_pairs, config.dataset), "localformer.segmentation.task:Segmentation")


def execute_and_exit(config: JobConfig) -> None:
    """For a process of its own. Any failure becomes its exit status, so that SLURM does not show COMPLETED."""
    try:
        execute(config)
    except Exception as error:
        told = f"Error: {error}\n" if isinstance(error, UserError) else traceback.format_exc()
        sys.stderr.write(told)
        if not isinstance(error, UserError):
            with suppress(OSError), RunFolder(run_path(config)).log.open("a", encoding="utf-8") as log:
                log.write(told)
        raise SystemExit(1) from None
