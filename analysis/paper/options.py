"""The variables of `make tableN`, checked."""

import argparse
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

from localformer.cli.overrides import COMMANDS, TRAININGS, key_of
from localformer.cli.settings import LAUNCHER_KEYS
from localformer.config.checks import choices
from localformer.config.identity import leaves, role
from localformer.errors import UserError, check_choice, require
from localformer.reports.names import read_names
from paper.ablations import ARGUMENTS, KEY, Ablation
from paper.layout import SCALES

CURVE_TABLES = ("table1", "table2", "table3")
# The keys of ARGS that add rows to a target.
ADDS_ROWS = {table: {"flatten"} for table in CURVE_TABLES} | {"orders": {"flatten", "model"}}
MAX_SEEDS = 100
OWN_DATASETS = {"paper": "imagenet", "medium": "imagenet100", "small": "cifar10", "smoke": "digits"}
# What ARGS may not set, because a table does. A row would otherwise hold another model than it names.
RESERVED = {
    "seed": 'Use SEEDS="0 1 2".',
    "runs_dir": "Use RUNS=FOLDER.",
    "run_dir": "Use RUNS=FOLDER.",
    "launcher": "Use RUN=local or RUN=slurm.",
    "dataset": "Use SCALE or DATA. At SCALE=small or matched, dataset=cifar10 chooses the official archive.",
} | dict.fromkeys(
    (
        *("experiment", "init", "continue_from", "model", "flatten", "task", "model.name", "flatten.name"),
        *("dataset.name", "dataset.image_size", "model.tokens", "model.pooling", "model.aggregator"),
        *("model.resize", "model.patch_size"),
    ),
    "Each row sets that itself. For other settings, call train_cls.py.",
)


@dataclass(frozen=True)
class Options:
    targets: list[str]
    scale: str
    run: str
    data: str  # the dataset whose rows are kept, or on which the benchmark of orders runs
    seeds: list[int]
    budget: float | None  # in GPU-hours
    runs: Path
    out: Path
    overrides: list[str]
    curves: list[str]  # further rows of Tables 1 to 3, or of the benchmark of orders
    models: list[str]  # further mixers of that benchmark
    mixers: list[str]  # the mixers and the orders of that benchmark. Empty: its own
    orders: list[str]
    ablations: list[Ablation]
    names: dict[str, str]  # the user's, for the values in the rows
    typed_args: str

    @property
    def dataset_of_orders(self) -> str | None:
        """The dataset that DATA names for the benchmark of orders, unless it is the scale's own."""
        if not self.data or self.data == OWN_DATASETS[self.scale]:
            return None
        names = {name.replace("_", ""): name for name in choices("dataset")}
        check_choice("DATA", name := names.get(self.data.replace("_", ""), self.data), list(names.values()))
        return name

    @property
    def imports(self) -> list[str]:
        return [module for word in self.overrides if key_of(word) == "imports" for module in listed(word)]

    @property
    def trains(self) -> bool:
        return self.run in ("local", "slurm")

    def for_command(self, command: str) -> list[str]:
        """The overrides, less the launcher's and those that only the other task has."""
        own, other = (_keys(name) for name in sorted(TRAININGS, key=lambda name: name != command))
        foreign = (other - own) | ({"dataset"} if command == "train_seg" else set())
        return [
            w for w in self.overrides if not key_of(w).startswith(LAUNCHER_KEYS) and key_of(w) not in foreign
        ]

    def departures(self, task: str) -> list[str]:
        """The overrides that affect results."""
        return [
            word
            for word in self.overrides
            if role(task, key_of(word)) != "runtime"
            and key_of(word).partition(".")[0] != "hydra"
            and key_of(word) != "dataset"
        ]

    def make_command(self, target: str) -> str:
        """The call that runs what `target` lacks."""
        variables = {
            "SCALE": self.scale,
            "RUN": self.run
            if self.trains
            else "slurm"
            if self.scale == "paper" and not self.data
            else "local",
            "DATA": self.data,
            "MIXERS": " ".join(self.mixers),
            "ORDERS": " ".join(self.orders),
            "SEEDS": " ".join(map(str, self.seeds)),
            "RUNS": "" if self.runs == Path("runs") else str(self.runs),
            "OUT": "" if self.out == Path("results") else str(self.out),
            "ARGS": self.typed_args,
            "NAMES": shlex.join(f"{value}={name}" for value, name in self.names.items()),
        }
        return " ".join(
            ["make", target, *(f"{name}={shlex.quote(text)}" for name, text in variables.items() if text)]
        )


def _keys(command: str) -> set[str]:
    return {key for key, _ in leaves(asdict(COMMANDS[command]()))}


def read_options(targets: list[str]) -> Options:
    parser = argparse.ArgumentParser(
        description="Print the paper's tables. `make help` explains the options."
    )
    parser.add_argument("targets", nargs="+", choices=targets)
    for name in (
        "scale",
        "run",
        "data",
        "seeds",
        "budget",
        "runs",
        "out",
        "args",
        "mixers",
        "orders",
        "names",
    ):
        parser.add_argument(f"--{name}", default="", type=str.strip)
    given = parser.parse_args()
    scale, run = given.scale.lower() or "paper", given.run.lower()
    check_choice("SCALE", scale, SCALES)
    if run:
        check_choice("RUN", run, ("local", "slurm", "plan"))
    runs, out = Path(given.runs or "runs").expanduser(), Path(given.out or "results").expanduser()
    require(runs.is_dir() or not runs.exists(), f"RUNS={runs} is a file. Give a folder.")
    mixers, orders = (list(dict.fromkeys(_words(text))) for text in (given.mixers, given.orders))
    require(
        "orders" in given.targets or not (mixers or orders), "MIXERS and ORDERS are only for make orders."
    )
    overrides, curves, models = _overrides(given.args, scale, given.targets, bool(given.data))
    ablations, overrides = _ablations(overrides)
    require(not (ablations and "study" in given.targets), "The study takes no ablation. Use make table7.")
    return Options(
        list(dict.fromkeys(given.targets)),
        scale,
        run,
        given.data.lower().replace("-", ""),
        _seeds(given.seeds),
        _budget(given.budget),
        runs,
        out,
        overrides,
        curves,
        models,
        mixers,
        orders,
        ablations,
        read_names(_split("NAMES", given.names)),
        given.args,
    )


def _split(variable: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(f"Cannot split {variable} into words: {error}.") from error


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,]+", text)


def _seeds(text: str) -> list[int]:
    words = _words(text)
    require(
        len(words) <= MAX_SEEDS and all(re.fullmatch(r"[0-9]{1,10}", word) for word in words),
        f'SEEDS takes up to {MAX_SEEDS} whole numbers, as in SEEDS="0 1 2", not `{text[:80]}`.',
    )
    return sorted({int(word) for word in words})


def _budget(text: str) -> float | None:
    require(
        re.fullmatch(r"|\d{1,3}(,\d{3})+(\.\d*)?|\d*\.?\d+", text),
        f"BUDGET takes a number of GPU-hours, as in BUDGET=400, not `{text[:80]}`.",
    )
    return float(text.replace(",", "")) if text else None


def _overrides(
    text: str, scale: str, targets: list[str], has_data: bool
) -> tuple[list[str], list[str], list[str]]:
    """The overrides, and the curves and the models that are to be added as rows."""
    words = _split("ARGS", text)
    keys = set.intersection(*(ADDS_ROWS.get(target, set()) for target in targets))
    curves, models = (
        [name for word in words if key_of(word) == key and key in keys for name in listed(word)]
        for key in ("flatten", "model")
    )
    words = [word for word in words if key_of(word) not in keys]
    free = ("dataset.image_size", "model.patch_size") if has_data and targets == ["orders"] else ()
    for word in words:
        require(
            "=" in word and not word.startswith("-"),
            f"ARGS takes key=value, not `{word}`. Quote a value with spaces: ARGS=\"data_dir='my data'\".",
        )
        if key_of(word) in RESERVED.keys() - free and not (
            word == "dataset=cifar10" and scale in ("small", "matched")
        ):
            raise UserError(f"ARGS cannot set {key_of(word)}. {RESERVED[key_of(word)]}")
    return words, curves, models


def listed(override: str) -> list[str]:
    """The items of key=[a,b] or of key=a,b."""
    return [item.strip(" '\"") for item in override.partition("=")[2].strip("[]").split(",")]


def _ablations(words: Sequence[str]) -> tuple[list[Ablation], list[str]]:
    """The ablations that these overrides ask for, and the other overrides. Commas sweep, as under -m."""
    given = {key_of(word): word for word in words if key_of(word).startswith(KEY)}
    names = [name for name in listed(given.pop(KEY, f"{KEY}=null")) if name != "null"]
    require(names or not given, f"{min(given, default='')} needs {KEY}=NAME in ARGS.")
    swept = []
    for key, word in sorted(given.items()):
        text = word.partition("=")[2]
        values = [text] if text[:1] in "[{'\"" else text.split(",")
        swept.append([f"{key.removeprefix(ARGUMENTS)}={value}" for value in values])
    found = [Ablation(name, tuple(arguments)) for name, *arguments in product(dict.fromkeys(names), *swept)]
    return found, [word for word in words if not key_of(word).startswith(KEY)]
