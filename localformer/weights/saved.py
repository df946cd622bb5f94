"""Trained weights, with all that is needed to use them, whatever their source."""

from dataclasses import asdict, dataclass, field
from typing import Any

import timm
from torch import Tensor, nn

from localformer.data.preprocessing import Preprocessing
from localformer.errors import UserError, suggest
from localformer.models.registry import MODELS


@dataclass(frozen=True)
class Architecture:
    """The arguments of `timm.create_model`, for one of this package's models or, as timm:NAME, for any other."""

    name: str
    arguments: dict[str, Any]

    def build(self) -> nn.Module:
        if self.name.startswith("timm:"):
            return timm.create_model(
                self.name.removeprefix("timm:"), num_classes=self.arguments["num_classes"]
            )
        if self.name not in MODELS:
            raise UserError(f"There is no model {self.name}.{suggest(self.name, MODELS)}")
        try:
            return MODELS[self.name](**self.arguments)
        except (TypeError, AssertionError) as error:
            raise UserError(f"Cannot build {self.name} from {self.arguments}: {error}") from error

    def changed(self, **arguments: Any) -> "Architecture":
        return Architecture(self.name, self.arguments | arguments)

    @property
    def curve(self) -> str:
        return str(self.arguments["flatten"])

    @property
    def is_vit(self) -> bool:
        return self.name.startswith(("vit_", "localformer_"))

    @property
    def has_aggregator(self) -> bool:
        return bool(self.arguments.get("aggregator", self.name.startswith("localformer_")))

    @property
    def fits_every_curve(self) -> bool:
        """Attention is blind to order, and positions are stored by place. So a plain ViT has no curve of its own."""
        return (
            self.is_vit and not self.has_aggregator and self.arguments.get("tokens", "patches") == "patches"
        )


@dataclass(frozen=True)
class SavedModel:
    source: str
    task: str
    architecture: Architecture
    preprocessing: Preprocessing
    classes: list[str]
    weights: dict[str, Tensor]
    wnids: list[str] = field(default_factory=list)  # of public ImageNet classes, whose own names are in words
    dataset: dict[str, Any] = field(default_factory=dict)  # the settings of a run's data
    segmenter: dict[str, Any] = field(default_factory=dict)  # what surrounds `architecture`, its backbone

    @classmethod
    def from_checkpoint(cls, content: dict[str, Any], source: str) -> "SavedModel":
        try:
            architecture = Architecture(**content["architecture"])
            preprocessing = Preprocessing(**content["preprocessing"])
            return cls(
                source,
                content["task"],
                architecture,
                preprocessing,
                content["classes"],
                content["model"],
                dataset=content["config"]["dataset"],
                segmenter=content["segmenter"] if content["task"] == "segmentation" else {},
            )
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{source} is not a whole checkpoint ({error!r}). Give a run's last.pt."
            ) from error

    def description(self) -> dict[str, Any]:
        """The part of a checkpoint that `from_checkpoint` reads, less the weights."""
        parts = {"architecture": asdict(self.architecture), "preprocessing": asdict(self.preprocessing)}
        return {"task": self.task, **parts, "classes": self.classes} | (
            {"segmenter": self.segmenter} if self.segmenter else {}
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
        more = f"; and {len(faults) - 4} more" * (len(faults) > 4)
        raise UserError(f"The weights of {source} do not fit the model: {'; '.join(faults[:4])}{more}. {fix}")
    model.load_state_dict(weights)
