"""Trained weights with all that is needed to use them, and their checkpoints. docs/training.md lists the keys."""

import hashlib
import pickle
import shlex
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, cast

import timm
import torch
from torch import Tensor, nn

from localformer.ablations import ABLATIONS
from localformer.curves.orders import is_known
from localformer.data.trained_on import TrainedOn
from localformer.data.transforms import Preprocessing
from localformer.errors import UserError, first_few
from localformer.files import Json
from localformer.provenance.order_digests import Orders, changed_orders
from localformer.runs.formats import FORMAT_VERSION, upgraded
from localformer.runs.metrics import Line
from localformer.runs.recovery import damage
from localformer.weights.architecture import Architecture


class Checkpoint(TypedDict, total=False):
    """The content of a .pt file, in today's format. It also has the facts of its `RunRecord`."""

    model: dict[str, Tensor]
    config: Json
    # What `SavedModel` describes.
    task: str
    architecture: Json
    preprocessing: Json
    classes: list[str]
    segmenter: Json
    new_layers: list[str]
    trained_on: Tensor
    unrecorded_runs: list[Json]
    trained_on_benchmarks: list[Json]
    trained_on_unknown: bool
    orders: Orders | None
    precision: str | None
    scores: Line  # only in best.pt and ema.pt
    # What a resume needs. best.pt and ema.pt lack these keys.
    optimizer: Json
    scaler: Json
    groups_ask_model: bool  # see `treatments` in training/optimizer.py
    ema: dict[str, Tensor]
    step: int
    losses: list[float]
    grad_norms: list[float]
    terms: list[dict[str, float]]
    peak: Line | None
    compiled: bool
    wall_seconds: float


@dataclass(frozen=True)
class SavedModel:
    source: str
    task: str
    architecture: Architecture
    preprocessing: Preprocessing
    classes: list[str]
    weights: dict[str, Tensor]
    wnids: list[str] = field(default_factory=list)  # of public ImageNet classes, whose own names are in words
    dataset: Json = field(default_factory=dict)  # the settings of a run's data
    segmenter: Json = field(default_factory=dict)  # a segmentation model's settings, other than its backbone
    imports: list[str] = field(default_factory=list)  # the user's modules that the run had
    new_layers: list[str] = field(default_factory=list)  # added by `init=`, and exempt from layer decay
    # The scores of best.pt or ema.pt, which are not the run's result.
    scores: Json = field(default_factory=dict)
    problem_type: str | None = None  # of a public head, as `transformers` names it
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    orders: Orders = field(default_factory=dict)  # the orders that the run used. Empty before format 5
    is_converted: bool = False  # whether these are public weights, under the name of our nearest model

    @cached_property
    def changed_orders(self) -> Orders:
        """The orders that these weights depend on, and that their curves no longer give."""
        changed = changed_orders(self.orders) if self.orders else {}
        return changed if changed and self.architecture.abilities.depends_on_order else {}

    @classmethod
    def from_checkpoint(cls, content: Checkpoint, source: str) -> "SavedModel":
        try:
            architecture = Architecture(**content["architecture"])
            preprocessing = Preprocessing(**content["preprocessing"])
            saved = cls(
                source,
                content["task"],
                architecture,
                preprocessing,
                content["classes"],
                content["model"],
                dataset=content["config"]["dataset"],
                segmenter=content["segmenter"] if content["task"] == "segmentation" else {},
                imports=content["config"].get("imports", []),
                new_layers=content["new_layers"],
                scores=content.get("scores", {}),
                trained_on=TrainedOn(
                    content.get("trained_on", torch.zeros(0, dtype=torch.int64)).numpy(),
                    content.get("unrecorded_runs", []),
                    content.get("trained_on_benchmarks", []),
                    content.get("trained_on_unknown", False),
                ).with_benchmark(content["config"]),
                orders=content.get("orders") or {},
            )
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{source} is not a whole checkpoint ({error!r}). Give a run's last.pt."
            ) from error
        _check_registered(architecture, saved.imports, source)
        return saved

    def digest(self) -> str:
        """A digest of the weights alone."""
        total = hashlib.sha256()
        for key in sorted(self.weights):
            total.update(self.weights[key].flatten().view(torch.uint8).numpy().data)
        return total.hexdigest()[:16]

    def description(self) -> Json:
        """The part of a checkpoint that `from_checkpoint` reads, less the weights."""
        description: Json = {
            "task": self.task,
            "architecture": asdict(self.architecture),
            "preprocessing": asdict(self.preprocessing),
            "new_layers": self.new_layers,
            "classes": self.classes,
        }
        if len(self.trained_on.digests):
            description["trained_on"] = torch.from_numpy(self.trained_on.digests)
        others = {
            "unrecorded_runs": self.trained_on.unrecorded,
            "trained_on_benchmarks": self.trained_on.benchmarks,
            "trained_on_unknown": self.trained_on.is_unknown,
            "segmenter": self.segmenter,
        }
        return description | {key: value for key, value in others.items() if value}


def _check_registered(architecture: Architecture, imports: list[str], source: str) -> None:
    """Ask the user to import the modules that a checkpoint needs. Importing them here would run untrusted code."""
    has_ablation = architecture.ablation in (None, *ABLATIONS)
    if imports and not (timm.is_model(architecture.name) and is_known(architecture.curve) and has_ablation):
        ablated = f" with the ablation {architecture.ablation}" if architecture.ablation else ""
        named = shlex.quote(f"imports=[{','.join(imports)}]")
        raise UserError(
            f"{source} holds {architecture.name}{ablated} on the curve {architecture.curve}, and was trained with "
            f"your module(s) {', '.join(imports)}. Opening a checkpoint imports nothing. If you trust that code, "
            f"add {named} to the command (--imports for a figure), or in Python import it first."
        )


def fill(model: nn.Module, weights: dict[str, Tensor], source: str, fix: str) -> None:
    """Load every weight, or name those that do not fit."""
    wanted = model.state_dict()
    faults = [f"{key} is missing" for key in wanted if key not in weights]
    faults += [f"{key} has no place" for key in weights if key not in wanted]
    faults += [
        f"{key} is {list(weights[key].shape)}, not {list(value.shape)}"
        for key, value in wanted.items()
        if key in weights and weights[key].shape != value.shape
    ]
    if faults:
        raise UserError(f"The weights of {source} do not fit the model: {first_few(faults, limit=4)}. {fix}")
    model.load_state_dict(weights)


def write_checkpoint(writing: AbstractContextManager[Path], content: Json) -> None:
    """`writing` yields the path to write, as `files.replacing` does."""
    with writing as partial, partial.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **_on_cpu(content)}, file)
        except RuntimeError as error:  # how torch's zip writer reports a full disk
            raise OSError(error.__context__ or error) from error


def read_checkpoint(path: Path) -> Checkpoint:
    """Only tensors and plain values are built, so a checkpoint cannot run code."""
    if not path.is_file():
        raise UserError(
            f"There is no checkpoint {path}. Give a run's last.pt or folder, hf:REPO or timm:NAME."
        )
    if fault := damage(path):
        raise UserError(
            f"{path} is damaged, or is no checkpoint ({fault}). Give a whole last.pt from a Localformer run."
        )
    try:
        content: Json = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise UserError(
            f"Cannot read {path}: it is damaged, or holds more than tensors and plain values. "
            "Give a whole last.pt from a Localformer run."
        ) from error
    return cast(Checkpoint, upgraded(content, path))


def _on_cpu(value: object) -> Any:
    """Move all tensors to the CPU, so that a plain `torch.load` opens the file on a machine with no GPU."""
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value
