"""A model without its weights: a name that timm knows, the arguments to build it with, and any ablation."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import timm
import torch
from timm.models import model_entrypoint, split_model_name_tag
from torch import Tensor, nn

import localformer.models  # noqa: F401  (registers our models)
from localformer.ablations import ablate
from localformer.config.families import PRESETS, SWITCHES
from localformer.config.families.localformer import VIT_SIZES
from localformer.config.options import Arguments, with_windows
from localformer.config.schema import WindowConfig
from localformer.config.sizes import image_shape
from localformer.config.switches import NEUTRAL
from localformer.curves.generators import own_generators
from localformer.errors import UserError, require, suggest
from localformer.models.registry import Abilities, abilities

DEFAULT_CURVE = "zigzag"
# These arguments are dropped for a model that does not accept them.
OFFERED = ("flatten", "img_size", "identity_start")
# With these arguments, a checkpoint could make `timm.create_model` read files or use the network.
REFUSED = ("pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir")


@dataclass(frozen=True)
class Architecture:
    name: str
    arguments: Arguments
    ablation: str | None = None
    ablation_args: Arguments = field(default_factory=dict)
    ablation_seed: int = 0  # so that the ablation draws the same numbers whenever the model is rebuilt

    def build(self) -> nn.Module:
        try:
            model = timm.create_model(self.name, **self.accepted_arguments)
        except (TypeError, AssertionError, RuntimeError) as error:
            raise UserError(f"Cannot build {self.name} from {self.arguments}: {error}") from error
        if "flatten" in self.arguments and (abilities(model).curve or DEFAULT_CURVE) != self.curve:
            raise UserError(
                f"{self.name} reads no order, so flatten={self.curve} would change nothing. Drop flatten. "
                "A model that reads one takes the argument `flatten`, and keeps it as `self.curve`."
            )
        return self.ablate(model)

    def ablate(self, model: nn.Module) -> nn.Module:
        with own_generators(self.ablation_seed):
            return ablate(model, self.ablation, self.ablation_args)

    @torch.no_grad()
    def check_rebuilds(self, model: nn.Module) -> None:
        """Refuse an ablated model that its checkpoint would not bring back. A rebuilt one is ablated before loading."""
        if self.ablation is None:
            return
        with own_generators():
            rebuilt, images = self.build(), torch.randn(1, 3, *image_shape(self.arguments["img_size"]))
        ours, theirs = (
            {key: value.shape for key, value in each.state_dict().items()} for each in (model, rebuilt)
        )
        if fits := ours == theirs:
            rebuilt.load_state_dict(model.state_dict())
        require(
            fits
            and torch.allclose(_probed(model, images), _probed(rebuilt, images), atol=1e-5, equal_nan=True),
            f"The ablation {self.ablation} computes something from the model's weights that a checkpoint would lose. "
            "Keep it in a parameter or in a persistent buffer, whose shape does not depend on the weights.",
        )

    @cached_property
    def unablated(self) -> "Architecture":
        return Architecture(self.name, self.arguments) if self.ablation else self

    @cached_property
    def accepted_arguments(self) -> Arguments:
        """`arguments`, without the optional ones that this model does not take.

        timm's functions take `**kwargs`, so only a trial shows that. An argument that the model names in a
        signature is never dropped: then it is its value that the model refused.
        """
        if ":" in self.name or not timm.is_model(self.name):
            raise UserError(
                f"There is no model {self.name}.{suggest(self.name, timm.list_models())} "
                "timm.list_models() has the names. For a model of your own, add imports=[MODULE]."
            )
        if refused := [key for key in REFUSED if key in self.arguments]:
            raise UserError(f"A model cannot take the argument {refused[0]}. Weights come from init=.")
        for dropped in () if self.name in PRESETS else self._droppable():
            kept = {key: value for key, value in self.arguments.items() if key not in dropped}
            try:
                model = _without_storage(self.name, kept)
            except (TypeError, AssertionError, RuntimeError):
                continue
            if not _named_arguments(self.name, model).intersection(dropped):
                return kept
        return self.arguments

    def _droppable(self) -> Iterator[tuple[str, ...]]:
        """The sets of arguments that may be dropped, smallest first. A switch may be dropped if it has its default."""
        defaults = {SWITCHES[name].argument: default for name, default in NEUTRAL.items()}
        optional = [
            key
            for key, value in self.arguments.items()
            if key in OFFERED or (key in defaults and value == defaults[key])
        ]
        return (dropped for count in range(len(optional) + 1) for dropped in combinations(optional, count))

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device, for inspecting its structure. Building it consumes no random numbers."""
        try:
            return _without_storage(self.name, self.accepted_arguments, self.ablate)
        except (TypeError, AssertionError, RuntimeError):
            return self.build()  # raises the error with a clear message

    @property
    def abilities(self) -> Abilities:
        """An ablation may add layers that see the order, also to a plain ViT."""
        able = abilities(self.skeleton)
        return replace(able, depends_on_order=True) if self.ablation else able

    @property
    def curve(self) -> str:
        return str(self.arguments.get("flatten", DEFAULT_CURVE))

    def takes(self, **arguments: object) -> bool:
        try:
            _without_storage(self.name, self.accepted_arguments | arguments)
        except TypeError:
            return False
        return True

    def changed(self, **arguments: object) -> "Architecture":
        return replace(self, arguments=self.arguments | arguments)

    def with_windows(self, windows: WindowConfig) -> "Architecture":
        """Settings that are None in `windows` stay unchanged. A window of 0 restores full attention."""
        return replace(self, arguments=with_windows(self.arguments, asdict(windows)))


def _probed(model: nn.Module, images: Tensor) -> Tensor:
    """The output and the last features, since a head may start at zero."""
    with own_generators(seed=0):
        model.eval()
        features = model.forward_features(images) if hasattr(model, "forward_features") else None  # type: ignore[operator]
        outputs = [each.flatten() for each in (model(images), features) if isinstance(each, Tensor)]
    model.train()
    return torch.cat(outputs)


def _without_storage(
    name: str, arguments: Arguments, change: Callable[[nn.Module], nn.Module] = lambda model: model
) -> nn.Module:
    with own_generators():
        try:
            with torch.device("meta"):
                return change(timm.create_model(name, **arguments))
        except Exception:  # some models compute with real numbers while they are built
            return change(timm.create_model(name, **arguments))


def _named_arguments(name: str, model: nn.Module) -> set[str]:
    entry = model_entrypoint(split_model_name_tag(name)[0])
    functions = [entry, *(vars(kind)["__init__"] for kind in type(model).__mro__ if "__init__" in vars(kind))]
    return {argument for function in functions for argument in inspect.signature(function).parameters}


def plain_vit(weights: dict[str, Tensor], **arguments: object) -> Architecture:
    """A plain ViT, named after our vit_* model of the nearest width, which is the model that `init=` then needs."""
    size = min(VIT_SIZES, key=lambda size: abs(VIT_SIZES[size]["embed_dim"] - arguments["embed_dim"]))
    layer_scale = {"init_values": 1.0} if "blocks.0.ls1.gamma" in weights else {}
    return Architecture(f"vit_{size}", {"flatten": "zigzag", **arguments, **layer_scale})


def fold_layer_scale(weights: dict[str, Tensor]) -> None:
    """Fold each LayerScale gain into the linear layer before it, in place. The model's function is unchanged."""
    for key in [key for key in weights if key.endswith((".ls1.gamma", ".ls2.gamma"))]:
        gain = weights.pop(key)
        layer = key.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] * gain[:, None]
        weights[f"{layer}.bias"] = weights[f"{layer}.bias"] * gain
