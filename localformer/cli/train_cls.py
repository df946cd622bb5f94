"""`train_cls.py` and `localformer-train-cls`."""

from functools import partial

from omegaconf import DictConfig

from localformer.cli.command import run_command
from localformer.cli.settings import typed


def job(composed: DictConfig) -> None:
    config = typed("train_cls", composed)

    from localformer.data.datasets import open_dataset
    from localformer.training.job import train

    open_data = partial(open_dataset, config.dataset.name, config.dataset.root)
    train(config, open_data, "localformer.classification.task:Classification")


def main() -> None:
    run_command("train_cls", job)
