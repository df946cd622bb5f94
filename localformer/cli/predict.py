"""`localformer-predict`."""

from pathlib import Path

from omegaconf import DictConfig

from localformer.cli.command import run_command
from localformer.cli.settings import typed
from localformer.config.checks import check_ranges


def job(composed: DictConfig) -> None:
    from localformer.data.pictures import pictures_at
    from localformer.runs.logs import logging_to

    config = typed("predict", composed)
    check_ranges(config, {"batch_size": (1, 2**16)})
    paths = pictures_at(Path(config.images))

    from localformer.classification.prediction import predict_labels
    from localformer.weights.sources import read_saved

    with logging_to():
        predict_labels(read_saved(config.checkpoint), paths, Path(config.out), config.batch_size)


def main() -> None:
    run_command("predict", job)
