"""What all Hydra commands share: their start, their sweeps, and how their errors reach the user."""

import os
import sys
from collections.abc import Callable
from functools import partial

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from localformer.cli.array import submit
from localformer.cli.overrides import normalize
from localformer.cli.settings import CONFIG_MODULE, composing, explained, typed
from localformer.config.identity import run_path
from localformer.config.schema import JobConfig
from localformer.errors import UserError, reporting_errors
from localformer.sweeps.execute import execute
from localformer.sweeps.schedule import Job, complete

SWEEP_FLAGS = ("-m", "--multirun")
MAX_JOBS = 1000  # in one sweep; also SLURM's default limit on an array


def run_command(name: str, job: Callable[[DictConfig], None] | None = None) -> None:
    """Run `job` under Hydra, with `conf/NAME.yaml` and the command line. By default the settings are a job."""
    job = job or partial(_execute, name)
    sweeping = any(word in SWEEP_FLAGS for word in sys.argv)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then passes errors on, instead of printing them
    with reporting_errors(), explained(name):
        words = normalize(name, [word for word in sys.argv[1:] if word not in SWEEP_FLAGS], sweeping)
        sys.argv[1:] = ["--multirun"] * sweeping + words
        if sweeping and not any(word.startswith("-") for word in words):
            configs = _expand(name, words)
            if any(config.launcher == "slurm" for config in configs):
                if failed := complete([Job(config) for config in configs], partial(submit, words)):
                    raise UserError("Not every run finished:\n" + "\n".join(failed))
                return

        def task(composed: DictConfig) -> None:
            job(composed)

        # A sweep goes on after a job's error. A single job ends there, before Hydra adds its own words.
        hydra.main(f"pkg://{CONFIG_MODULE}", name, version_base="1.3")(
            task if sweeping else reporting_errors()(task)
        )()


def _execute(name: str, composed: DictConfig) -> None:
    config = typed(name, composed)
    if config.launcher == "slurm" and "SUBMITIT_EXECUTOR" not in os.environ:
        raise UserError("launcher=slurm needs -m, even for one job. Without it, this would run on this node.")
    execute(config)


def _expand(name: str, words: list[str]) -> list[JobConfig]:
    """Every job's settings, checked before the first one starts or is queued."""
    with composing(name):
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        overrides, count = parser.parse_overrides(words), 1
        for override in overrides:
            if override.is_discrete_sweep():
                count *= sum(1 for _ in zip(range(MAX_JOBS + 1), override.sweep_iterator(), strict=False))
        if count > MAX_JOBS:
            raise UserError(f"This sweep has more than {MAX_JOBS:,} jobs. Split it.")
        [jobs] = BasicSweeper.split_arguments(overrides, None)
        configs = [typed(name, hydra.compose(name, list(job))) for job in jobs]
    configs = [config for config in configs if isinstance(config, JobConfig)]
    if len({run_path(config) for config in configs}) < len(configs):
        raise UserError(
            "Several jobs of this sweep would share one folder. Set runs_dir instead of run_dir, "
            "and sweep only settings that affect the result."
        )
    return configs
