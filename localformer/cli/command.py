"""What all Hydra commands share: their start, and how their errors reach the user."""

import os
import sys
from collections.abc import Callable
from itertools import product

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from localformer.cli.overrides import quote_paths
from localformer.cli.settings import CONFIG_MODULE, compose, explained
from localformer.config.identity import run_path
from localformer.config.schema import RunConfig
from localformer.errors import UserError, reporting_errors


def run_command(name: str, job: Callable[[DictConfig], None]) -> None:
    """Run `job` under Hydra, with the config `conf/NAME.yaml` and the overrides on the command line."""
    sweeping = bool({"-m", "--multirun"} & set(sys.argv))
    sys.argv[1:] = quote_paths(sys.argv[1:], sweeping)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then passes errors on, instead of printing them
    with reporting_errors(), explained(name):
        if sweeping and not any(
            word.startswith("-") and word not in ("-m", "--multirun") for word in sys.argv
        ):
            _check_sweep(name, [word for word in sys.argv[1:] if not word.startswith("-")])
        # A sweep goes on after a job's error. A single job ends there, before Hydra adds its own words.
        task = job if sweeping else reporting_errors()(job)
        hydra.main(f"pkg://{CONFIG_MODULE}", name, version_base="1.3")(task)()


def _check_sweep(name: str, arguments: list[str]) -> None:
    """Check every job's settings before the first one starts or is queued."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_discrete_sweep()
        else [str(override.input_line)]
        for override in OverridesParser.create().parse_overrides(arguments)
        if "glob(" not in str(override.input_line)  # only Hydra's sweeper can expand these
    ]
    configs = [compose(name, list(overrides)) for overrides in product(*choices)]
    folders = [run_path(config) for config in configs if isinstance(config, RunConfig)]
    if len(set(folders)) < len(folders):
        raise UserError(
            "Several jobs of this sweep would share one folder. Set runs_dir instead of run_dir, "
            "and sweep only settings that affect the result."
        )
