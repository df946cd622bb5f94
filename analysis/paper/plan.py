"""From a table's arms to jobs, each with its settings and the command that runs it by hand."""

import multiprocessing
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import hydra

from localformer.cli.overrides import key_of, normalize
from localformer.cli.settings import as_dataclass, checked_settings, composing
from localformer.config.families import PRESETS, SWITCHES
from localformer.config.identity import OWN_DATA
from localformer.config.sizes import UNCROPPED_SIDE
from localformer.config.switches import has_use_for
from localformer.errors import UserError
from localformer.inputs import Today
from localformer.launch.jobs import Job
from localformer.machine import cores
from localformer.runs.decision import StoredRun, reason_to_redo
from localformer.runs.finding import run_path
from localformer.runs.folder import RunFolder
from localformer.runs.record import Kind, RunRecord
from paper.layout import Arm, Evaluation, Training
from paper.rescues import find_rescue, rescue_start

Command = tuple[str, tuple[str, ...]]  # its name and its overrides
RUN_PATHS = ("runs_dir", "run_dir", "init", "checkpoint", "continue_from")
NUMBERS = {"seed": int, "optimizer.lr": float, "dataset.holdout": float}
PASSED_TO_EVALUATIONS = (
    *("data_dir", "dataset.skip", "imports", "again"),
    *("train.devices", "train.workers", "train.precision"),
)
MAX_PROCESSES = 4  # a login node is shared
_COMPOSED: dict[Command, Any] = {}  # every round of a study has a new planner, and most of the same runs


@dataclass
class Planner:
    """`shared(command)` gives the user's overrides."""

    shared: Callable[[str], Sequence[str]]
    runs: Path
    chosen_seeds: Sequence[int] = ()

    def __post_init__(self) -> None:
        self._planned: dict[tuple[Arm, int], Job] = {}
        # The runs that stand in for one that diverged, and how they differ.
        self.rescues: dict[Path, str] = {}

    @cached_property
    def today(self) -> Today:
        return Today()

    def compose_ahead(self, arms: Iterable[Arm]) -> None:
        """Hydra takes a fifth of a second for each run's settings, so several processes share that work."""
        trainings = [arm for last in arms for arm in lineage(last) if isinstance(arm, Training)]
        commands = list(
            {(arm.command, _split(self._overrides(arm))[0]) for arm in trainings} - _COMPOSED.keys()
        )
        if (processes := min(cores(), MAX_PROCESSES, len(commands) // 8)) > 1:
            with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
                _COMPOSED.update(zip(commands, pool.map(_compose, *zip(*commands, strict=True)), strict=True))

    def seeds(self, arm: Arm) -> Sequence[int]:
        is_free = not (isinstance(arm, Training) and arm.is_screening)
        return (is_free and self.chosen_seeds) or range(arm.first_seed, arm.first_seed + arm.seeds)

    def job(self, arm: Arm, seed: int) -> Any:
        if (arm, seed) not in self._planned:
            job, words = (
                self._training(arm, seed) if isinstance(arm, Training) else self._evaluation(arm, seed)
            )
            job.config.command = shlex.join(["python", *words])
            self._planned[arm, seed] = job
        return self._planned[arm, seed]

    def jobs(self, arms: Iterable[Arm]) -> dict[Path, tuple[Job, str]]:
        """Every job once, with its command, and after the job that it needs."""
        found = {}
        for last in dict.fromkeys(arms):
            for seed in self.seeds(last):
                for arm in lineage(last):
                    job = self.job(arm, seed)
                    found[job.path] = job, job.config.command
        return found

    def departures(self, arms: Iterable[Arm]) -> Iterator[str]:
        """A sentence for each kind of the user's overrides that some of these runs do not get."""
        trainings = [arm for last in arms for arm in lineage(last) if isinstance(arm, Training)]
        if kept := dict.fromkeys(word for arm in trainings for word in self._protected(arm)):
            yield f"Fine-tuning keeps its own recipe, without {' '.join(kept)}."
        for word in dict.fromkeys(word for arm in trainings for word in self._foreign(arm)):
            models = dict.fromkeys(self._model(arm) for arm in trainings if word not in self._foreign(arm))
            yield (
                f"{word} applies only to the rows of {', '.join(models)}."
                if models
                else f"{word} applies to no row."
            )

    def check_switches(self, arms: Iterable[Arm]) -> None:
        foreign = [set(self._foreign(arm)) for arm in arms if isinstance(arm, Training)]
        if unused := foreign and set.intersection(*foreign):
            raise UserError(f"No row has a model that {min(unused)} applies to. Drop it from ARGS.")

    def has_own_root(self, arm: Arm) -> bool:
        """Whether the user gave a folder of images. It may hold any images, so no record of ours applies to it."""
        return any(
            key_of(word) == "dataset.root"
            for each in lineage(arm)
            if isinstance(each, Training)
            for word in self.shared(each.command)
        )

    def dataset(self, arm: Arm) -> str:
        """As DATA names it, whichever way its images are stored."""
        dataset = self.own_settings(arm).dataset
        return Path(dataset.root).name if dataset.name in OWN_DATA else dataset.name.removesuffix("_folder")

    def _protected(self, arm: Training) -> list[str]:
        return [word for word in self.shared(arm.command) if key_of(word) in arm.protected]

    def _foreign(self, arm: Training) -> list[str]:
        """The switches that this arm's model has no use for. Without them, it shares the plain table's runs."""
        switches = {f"model.{name}": name for name in SWITCHES}
        given = [word for word in self.shared(arm.command) if key_of(word) in switches]
        model = self._model(arm) if given else ""
        return [
            word for word in given if model not in PRESETS or not has_use_for(model, switches[key_of(word)])
        ]

    def _model(self, arm: Training) -> str:
        return str(self.own_settings(arm).model.name)

    def own_settings(self, arm: Arm) -> Any:
        """Of the run that the arm trains or scores, without the user's overrides."""
        training = arm if isinstance(arm, Training) else arm.of
        return _compose(training.command, _split(training.overrides)[0])

    def _overrides(self, arm: Training) -> tuple[str, ...]:
        withheld = (*self._protected(arm), *self._foreign(arm))
        shared = [word for word in self.shared(arm.command) if word not in withheld]
        return tuple({word.partition("=")[0]: word for word in [*arm.overrides, *shared]}.values())

    def _training(self, arm: Training, seed: int) -> tuple[Job, list[str]]:
        needs = self.job(arm.init, seed).path if arm.init else None
        words = [*self._overrides(arm), f"seed={seed}", *self._runs_dir()]
        words += [f"init={shown(needs / 'last.pt')}"] if needs else []
        config = _settings(arm.command, words)
        if (rescue := find_rescue(config)) and not reason_to_redo(
            StoredRun(config, RunFolder(run_path(config)))
        ):
            changed = rescue.differences(RunRecord(config), Kind.SETTING)
            changes = [f"{each.key}={each.there}" for each in changed if each.key != "continue_from"]
            start = shown(rescue_start(config, rescue.training))
            words += [f"continue_from={start}", *changes]
            config = _settings(arm.command, words)
            self.rescues[run_path(config)] = (
                f"It went on from {start} with {' '.join(changes) or 'no change'}."
            )
        return Job(config, needs), [f"{arm.command}.py", *words]

    def _evaluation(self, arm: Evaluation, seed: int) -> tuple[Job, list[str]]:
        """It lies inside the run that it scores, so that it cannot outlive those weights."""
        parent = self.job(arm.of, seed)
        dataset = parent.config.dataset
        # Scores of large images that were cropped lie in `extrapolation`, and must not be mixed with these.
        folder = parent.path / ("uncropped" if max(arm.sizes) >= UNCROPPED_SIDE else "extrapolation")
        words = [
            f"checkpoint={shown(parent.path / 'last.pt')}",
            f"sizes=[{','.join(map(str, arm.sizes))}]",
            *([f"flatten=[{','.join(arm.curves)}]"] if arm.curves else []),
            *([f"resize={arm.resize[0]}"] if len(arm.resize) == 1 else []),
            f"dataset={dataset.name}",
            *([f"dataset.root={shown(Path(dataset.root))}"] if dataset.root else []),
            *(word for word in self._overrides(arm.of) if key_of(word) in PASSED_TO_EVALUATIONS),
            *self._runs_dir(),
            f"run_dir={shown(folder)}",
        ]
        return Job(_settings("eval_extrapolation", words), parent.path), ["eval_extrapolation.py", *words]

    def _runs_dir(self) -> list[str]:
        return [] if self.runs == Path("runs") else [f"runs_dir={self.runs}"]


def _settings(command: str, words: Sequence[str]) -> Any:
    """The settings that the command gives for these words. Hydra composes them once for all seeds and runs."""
    composed, values = _split(tuple(words))
    config = deepcopy(_compose(command, composed))
    for key, value in values.items():
        owner, _, name = key.rpartition(".")
        setattr(getattr(config, owner) if owner else config, name, value)
    return checked_settings(command, config, normalize(command, list(words)))


def _split(overrides: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, object]]:
    """The overrides that Hydra composes, and the values that vary between the runs of an arm or of a screening.

    No config of ours refers to those values. A user's override might.
    """
    composed: list[str] = []
    values: dict[str, object] = {}
    is_referred_to = any("${" in word for word in overrides)
    for word in overrides:
        key, _, text = word.partition("=")
        if key in RUN_PATHS:
            values[key] = text
            composed += ["checkpoint=later"] if key == "checkpoint" else []
        elif key in NUMBERS and re.fullmatch(r"\d+(\.\d+)?(e-\d+)?", text) and not is_referred_to:
            values[key] = NUMBERS[key](text)
        else:
            composed.append(word)
    return tuple(composed), values


def _compose(command: str, overrides: tuple[str, ...]) -> Any:
    if (command, overrides) not in _COMPOSED:
        words = normalize(command, list(overrides))
        with composing(command, words):
            _COMPOSED[command, overrides] = as_dataclass(command, hydra.compose(command, words))
    return _COMPOSED[command, overrides]


def lineage(arm: Arm) -> list[Arm]:
    """The arms that it needs, from the one that is trained first, and then itself."""
    parent = arm.init if isinstance(arm, Training) else arm.of
    return [*lineage(parent), arm] if parent else [arm]


def shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
