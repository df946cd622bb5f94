"""Registering a family's sizes with timm, and asking any model what it can do."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from localformer.config.options import Arguments, Preset
from localformer.errors import UserError
from localformer.models.layers import resize_positions


@dataclass(frozen=True)
class Abilities:
    curve: str | None = None  # the curve that it reads along; None for a model that takes no `flatten`
    depends_on_order: bool = True  # False only if its weights give the same function under every curve
    resize_methods: tuple[str, ...] = ()  # the values of `resize` with which `set_input_size` works
    gives_feature_maps: bool = False  # of any image size, as a segmentation backbone must
    # It is laid out like `Localformer`, so `init=` may start it from any ViT and add an aggregator.
    takes_vit_weights: bool = False
    # It has the `pos_embed` and the final norm of timm's ViT, which `init=` may resize and drop.
    has_position_table: bool = False
    patch_follows_image: bool = False  # its patch size is not part of the model's size, so `init=` sets it


def abilities(model: nn.Module) -> Abilities:
    able = Abilities(**{name: getattr(model, name, safe) for name, safe in vars(Abilities()).items()})
    return replace(able, has_position_table=able.has_position_table or able.takes_vit_weights)


def classifier_names(model: nn.Module) -> list[str]:
    """The layers that map features to classes, by timm's `get_classifier`, or else a layer named `head`."""
    found = model.get_classifier() if hasattr(model, "get_classifier") else getattr(model, "head", None)  # type: ignore[operator]
    layers = found if isinstance(found, tuple | list) else [found]
    return [name for name, module in model.named_modules() if any(module is layer for layer in layers)]


default_cfgs: dict[str, object] = {}  # timm looks for this name in the module that registers a model


def register(family: type[nn.Module], presets: Iterable[Preset]) -> None:
    for preset in presets:
        _register(family, preset)


def _register(family: type[nn.Module], preset: Preset) -> None:
    name, side = preset.name, preset.side

    def create(pretrained: bool = False, **given: object) -> nn.Module:
        if pretrained and not isinstance(given.get("pretrained_cfg"), dict):  # an export has its own cfg
            raise UserError(f"{name} has no published weights. localformer.load(PATH) opens trained ones.")
        arguments = preset.complete(preset.options.unrecorded | given if pretrained else given)
        stages = preset.arguments.get("widths") or preset.arguments.get("depths")
        features = {"out_indices": tuple(range(len(stages))) if stages else 3, "feature_cls": "getter"}
        fit = partial(_at_own_size, preset, arguments)
        model: Any = build_model_with_cfg(
            family, name, pretrained, feature_cfg=features, pretrained_filter_fn=fit, **arguments
        )
        model.patch_size = to_2tuple(arguments["patch_size"])[0]
        model.patch_follows_image = "patch_size" not in preset.arguments
        model.pretrained_cfg["input_size"] = (arguments.get("in_chans", 3), *to_2tuple(arguments["img_size"]))
        return model

    create.__name__ = name
    config = {
        "input_size": (3, side, side),
        "fixed_input_size": True,
        "crop_pct": 0.875 if side == 224 else 1.0,
        "interpolation": "bicubic",
        "mean": IMAGENET_DEFAULT_MEAN,
        "std": IMAGENET_DEFAULT_STD,
        "classifier": getattr(family, "classifier_name", "head"),
    }
    default_cfgs.update(generate_default_cfgs({name: config}))
    register_model(create)


def _at_own_size(
    preset: Preset, arguments: Arguments, weights: dict[str, Tensor], model: Any
) -> dict[str, Tensor]:
    """Adapt an export's weights to a model that timm has built with another `img_size`."""
    old, new = _grid(preset.complete(model.pretrained_model_args or arguments)), _grid(arguments)
    if old == new:
        return weights
    if abilities(model).has_position_table:
        table = resize_positions(weights["pos_embed"], old, new, "grid", model.curve, model.antialias)
        return weights | {"pos_embed": table}
    # Per-token weights would load without error on another grid with as many tokens, so refuse that too.
    own, head = model.state_dict(), tuple(classifier_names(model))
    if prod(old) == prod(new) or any(
        own[key].shape != weights[key].shape for key in own if not key.startswith(head)
    ):
        raise UserError(f"The weights of this {preset.name} are for {old} patches, not {new}. Drop img_size.")
    return weights


def _grid(arguments: Arguments) -> tuple[int, int]:
    (height, width), patch = to_2tuple(arguments["img_size"]), to_2tuple(arguments["patch_size"])
    return height // patch[0], width // patch[1]
