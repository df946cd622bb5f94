"""Registering one size of a model family with timm."""

from collections.abc import Callable
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from localformer.errors import UserError

MODELS: dict[str, Callable[..., nn.Module]] = {}
default_cfgs: dict[str, Any] = {}  # timm looks for this name in the module that registers a model


def nano_patch(side: int) -> int:
    """A power of two that leaves at least 8 patches a side, kept within 2 to 16: 4 on CIFAR."""
    return max(patch for patch in (2, 4, 8, 16) if patch == 2 or (side >= 8 * patch and side % patch == 0))


def pyramid_patch(side: int) -> int:
    """Half of that, for the nanos that shrink their grid from stage to stage."""
    return nano_patch(side) // 2


def register(
    name: str, family: type[nn.Module], side: int, patch: Callable[[int], int] = nano_patch, **size: Any
) -> None:
    """Register `name`, made for images of `side` pixels. `patch` chooses the patch if `size` has none."""

    def create(pretrained: bool = False, **overrides: Any) -> nn.Module:
        if pretrained and not isinstance(overrides.get("pretrained_cfg"), dict):  # an export brings its own
            raise UserError(f"{name} has no published weights. localformer.load(PATH) opens trained ones.")
        arguments = {"img_size": side, **size, **overrides}
        height, width = to_2tuple(arguments["img_size"])
        patch_size = to_2tuple(arguments.setdefault("patch_size", patch(min(height, width))))[0]
        if height % patch_size or width % patch_size:
            nearest = max(round(height / patch_size), 1) * patch_size
            raise UserError(
                f"{name} cannot cut {height}x{width} images into patches of {patch_size}. "
                f"Use a multiple of {patch_size} as the image size, such as {nearest}."
            )
        stages = size.get("widths") or size.get("depths")
        features = {"out_indices": tuple(range(len(stages))) if stages else 3, "feature_cls": "getter"}
        model: Any = build_model_with_cfg(family, name, pretrained, feature_cfg=features, **arguments)
        model.patch_size, model.patch_follows_image = patch_size, "patch_size" not in size
        model.pretrained_cfg["input_size"] = (arguments.get("in_chans", 3), height, width)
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
    MODELS[name] = register_model(create)
