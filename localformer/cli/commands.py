"""The Hydra commands: their start, their sweeps, and how their errors reach the user."""

import argparse
import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from localformer.cli.default_optimizer import MUON, has_muon_recipe
from localformer.cli.overrides import explained, key_of, normalize
from localformer.cli.settings import (
    CONFIG_MODULE,
    as_dataclass,
    checked_settings,
    compose,
    composing,
    init_overrides,
    settings_of,
    slurm_request,
)
from localformer.cli.stored_settings import split_config_path, stored_config
from localformer.config.checks import check_features, check_image_size, check_prediction
from localformer.config.identity import scoring_settings
from localformer.config.schema import ExportConfig, FeaturesConfig, JobConfig, PredictConfig
from localformer.errors import UserError, check_choice, reporting_errors, require
from localformer.evaluate import evaluate
from localformer.files import claim_file, claim_folder
from localformer.launch.jobs import Job, State, describe, survey
from localformer.launch.local import run_locally
from localformer.launch.schedule import complete, refuse_other_code
from localformer.provenance.source import Snapshot
from localformer.runs.finding import run_path
from localformer.runs.metrics import logging_to
from localformer.train import train
from localformer.training.meeting import meeting
from localformer.user_modules import import_modules

SWEEP_FLAGS = ("-m", "--multirun")
SHOWING_FLAGS = ("-h", "--help", "-c", "--cfg")
HYDRA_PLUGINS = ("hydra/launcher", "hydra/sweeper")  # a sweep that sets one of these is left to Hydra
MAX_JOBS = 1000  # in one sweep; also SLURM's default limit on an array


def run_command(name: str, job: Callable[[Any], None]) -> None:
    """Call `job` with the settings of `conf/NAME.yaml` and the command line: once, or for each job of a sweep."""
    sweeping = any(word in SWEEP_FLAGS for word in sys.argv)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then passes errors on, instead of printing them
    # The other nodes of a job must hear of a mistake in this node's command. The jobs of a sweep meet for themselves.
    is_one_job = job in (train, evaluate) and not sweeping
    with reporting_errors(), meeting() if is_one_job else nullcontext():
        _run_command(name, job, sweeping)


def _run_command(name: str, job: Callable[[Any], None], sweeping: bool) -> None:
    run, words = split_config_path([word for word in sys.argv[1:] if word not in SWEEP_FLAGS])
    words = normalize(name, words, sweeping)
    base = name if run is None else stored_config(name, run, words)
    with explained(name, words):
        if sweeping and not any(word.startswith("-") for word in words):
            jobs = _as_jobs(_expand(name, base, words, run))
            if jobs and not any(key_of(word) in HYDRA_PLUGINS for word in words):
                return _sweep(jobs, words)
        elif not (sweeping or run) and any(key_of(word) in SHOWING_FLAGS for word in words):
            words = [*_implied(name, words), *words]
        sys.argv[1:] = ["--multirun", *words] if sweeping else words

        def run_job(config: object) -> None:
            require(
                getattr(config, "launcher", None) != "slurm" or "SUBMITIT_EXECUTOR" in os.environ,
                "launcher=slurm needs -m, even for one job. Without -m, the job would run on this node.",
            )
            job(config)

        def task(composed: DictConfig) -> None:
            given = list(HydraConfig.get().overrides.task)
            run_job(checked_settings(name, as_dataclass(name, composed), given, run))

        # hydra.main composes the settings twice, so it is used only for sweeps and Hydra's own flags and keys.
        if not (sweeping or any(word.startswith("-") or "hydra" in word for word in words)):
            return run_job(settings_of(name, words, base, run))
        # From Python 3.14, argparse checks help texts, and rejects a lazy one of Hydra's (its issue 3121).
        with mock.patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True):
            # A sweep continues after a job fails. A single job exits at once, before Hydra adds to the message.
            hydra.main(f"pkg://{CONFIG_MODULE}", base, version_base="1.3")(
                task if sweeping else reporting_errors()(task)
            )()


def _implied(name: str, words: list[str]) -> list[str]:
    """The overrides that `init=` or a nano implies, so that --help and --cfg show them."""
    overrides = [word for word in words if "=" in word and not word.startswith("-")]
    if has_muon_recipe(overrides):
        return [MUON]
    return init_overrides(compose(name, overrides), overrides) if "init" in map(key_of, overrides) else []


def _expand(name: str, base: str, words: list[str], run: Path | None) -> list[JobConfig]:
    """Every job's settings, checked before the first one starts or is queued."""
    with composing(name, words):
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        overrides = parser.parse_overrides(words)
        sweeps = (each.sweep_iterator() for each in overrides if each.is_discrete_sweep())
        count = math.prod(len(list(islice(values, MAX_JOBS + 1))) for values in sweeps)
        require(count <= MAX_JOBS, f"This sweep has more than {MAX_JOBS:,} jobs. Split it.")
        [jobs] = BasicSweeper.split_arguments(overrides, None)
        configs = [settings_of(name, list(job), base, run) for job in jobs]
    return [config for config in configs if isinstance(config, JobConfig)]


def _as_jobs(configs: list[JobConfig]) -> list[Job]:
    """Merge configs that score one run in several ways into one job. No other configs may share a folder."""
    sharing: dict[Path, dict[str, JobConfig]] = defaultdict(dict)
    for config in configs:
        sharing[run_path(config)][json.dumps(scoring_settings(config))] = config
    if sum(map(len, sharing.values())) < len(configs):
        raise UserError(
            "Several jobs of this sweep would share one folder. Set runs_dir instead of run_dir, "
            "and sweep only settings that affect the result."
        )
    return [Job(first, rescorings=tuple(others)) for first, *others in map(dict.values, sharing.values())]


def _sweep(jobs: list[Job], words: list[str]) -> None:
    snapshot = Snapshot()
    if any(job.config.launcher == "slurm" for job in jobs):
        failed = complete(jobs, snapshot, slurm_request(words))
    else:  # a finished job is run too: it checks its data, and prints its score
        refuse_other_code(jobs, survey(jobs, snapshot))
        causes = run_locally(jobs, snapshot)
        failed = [describe(path, State("failed", cause)) for path, cause in causes.items()]
    require(not failed, "Not every run finished:\n" + "\n".join(failed))


def train_cls() -> None:
    run_command("train_cls", train)


def train_seg() -> None:
    run_command("train_seg", train)


def eval_extrapolation() -> None:
    run_command("eval_extrapolation", evaluate)


@logging_to()
def _predict(config: PredictConfig) -> None:
    from localformer.data.images import images_at

    check_prediction(config)
    paths = images_at(Path(config.images))
    import_modules(config.imports)

    from localformer.tools.predict import predict

    predict(config, paths)


def predict() -> None:
    run_command("predict", _predict)


@logging_to()
def _features(config: FeaturesConfig) -> None:
    from localformer.data.images import images_at

    check_features(config)
    paths = images_at(Path(config.images))
    import_modules(config.imports)

    from localformer.tools.features import write_features
    from localformer.weights.rebuilding import open_weights

    write_features(open_weights(config.checkpoint), paths, config)


def features() -> None:
    run_command("features", _features)


@logging_to()
def _export(config: ExportConfig) -> None:
    kind = config.format.lower()
    check_choice("format", kind, ("hub", "onnx"))
    if config.image_size is not None:
        check_image_size("image_size", config.image_size)
    out = Path(config.out)
    require(
        kind == "hub" or out.suffix.lower() == ".onnx",
        f"An ONNX export is one file, not {out}. Set out=FILE.onnx",
    )
    claim = claim_folder if kind == "hub" else claim_file
    output = claim(out, "localformer-export", config.overwrite)
    import_modules(config.imports)

    from localformer.loading import rebuild
    from localformer.tools.export import Graph, export_hub, export_onnx
    from localformer.weights.rebuilding import open_weights

    saved = open_weights(config.checkpoint)
    if saved.task == "segmentation":
        require(
            kind == "onnx",
            f"{saved.source} is a segmentation model, which timm cannot open. Use format=onnx.",
        )
        from localformer.tools.segmenter_export import segmenter_graph  # only this task imports mmseg

        gap = export_onnx(saved, *segmenter_graph(saved, config.image_size), out, output)
    else:
        require(config.image_size is None, "A classifier is exported at its own size. Drop image_size.")
        model, preprocessing = rebuild(saved), saved.preprocessing
        if kind == "hub":
            gap = export_hub(saved, model, out, output)
        else:
            graph = Graph(model, asdict(preprocessing), preprocessing.shape, [preprocessing.shape])
            gap = export_onnx(saved, model, graph, out, output)
    print(f"Wrote {out}. Its outputs are those of {saved.source}, within {gap:.1e}, at batch sizes 1 and 3.")


def export() -> None:
    run_command("export", _export)
