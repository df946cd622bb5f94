"""Every model's name and size, registered with timm."""

from collections.abc import Callable
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import to_2tuple
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from localformer.errors import UserError
from localformer.models.fpn_mlp import FpnMlp
from localformer.models.localformer import Localformer
from localformer.models.mixer import Mixer
from localformer.models.swin import Swin

VIT_SIZES: dict[str, dict[str, Any]] = {
    "t16": {"patch_size": 16, "embed_dim": 192, "depth": 12, "num_heads": 3, "global_pool": "token"},
    "s14": {"patch_size": 14, "embed_dim": 384, "depth": 12, "num_heads": 6, "global_pool": "avg"},
    "b16": {"patch_size": 16, "embed_dim": 768, "depth": 12, "num_heads": 12, "global_pool": "avg"},
    "l14": {"patch_size": 14, "embed_dim": 1024, "depth": 24, "num_heads": 16, "global_pool": "avg"},
    "t2": {"patch_size": 2, "embed_dim": 192, "depth": 12, "num_heads": 3, "global_pool": "token"},
    "nano": {"embed_dim": 64, "depth": 4, "num_heads": 2, "mlp_ratio": 2, "global_pool": "avg"},
}

MODELS: dict[str, Callable[..., nn.Module]] = {}
default_cfgs: dict[str, Any] = {}  # timm looks for this name in the module that registers a model


def nano_patch(side: int) -> int:
    """A power of two that leaves at least 8 patches a side, kept within 2 to 16: 4 on CIFAR."""
    return max(patch for patch in (2, 4, 8, 16) if patch == 2 or (side >= 8 * patch and side % patch == 0))


def pyramid_patch(side: int) -> int:
    """Half of that, for the nanos that shrink their grid from stage to stage."""
    return nano_patch(side) // 2


def _register(
    name: str, family: type[nn.Module], side: int, patch: Callable[[int], int] = nano_patch, **size: Any
) -> None:
    """Register `name`, made for images of `side` pixels. `patch` chooses the patch if `size` has none."""

    def create(pretrained: bool = False, **overrides: Any) -> nn.Module:
        if pretrained:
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
        model: Any = build_model_with_cfg(family, name, False, feature_cfg=features, **arguments)
        model.patch_size = patch_size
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
    }
    default_cfgs.update(generate_default_cfgs({name: config}))
    MODELS[name] = register_model(create)


for _suffix, _size in VIT_SIZES.items():
    _side = 32 if _suffix in ("t2", "nano") else 224
    _register(f"vit_{_suffix}", Localformer, _side, flatten="zigzag", aggregator=False, **_size)
    _register(f"localformer_{_suffix}", Localformer, _side, flatten="hilbert", aggregator=True, **_size)

_register("mixer_b4", Mixer, 32, patch_size=4, embed_dim=768, num_blocks=12)
_register("mixer_b8", Mixer, 32, patch_size=8, embed_dim=768, num_blocks=12)
_register("mixer_nano", Mixer, 32, embed_dim=64, num_blocks=4, mlp_ratio=(0.5, 2))
_register("fpn_mlp", FpnMlp, 32, patch_size=1)
_register("fpn_mlp_nano", FpnMlp, 32, pyramid_patch, widths=(32, 64, 128), depth=1, mlp_ratio=2)
_S3_TINY: dict[str, Any] = {"window_size": (7, 7, 14, 7), "depths": (2, 2, 6, 2), "num_heads": (3, 6, 12, 24)}
_register("swin_s3_t", Swin, 224, patch_size=4, embed_dim=96, drop_path_rate=0.0, **_S3_TINY)
_SWIN_NANO: dict[str, Any] = {"window_size": 4, "depths": (2, 2), "num_heads": (2, 4), "mlp_ratio": 2}
_register("swin_nano", Swin, 32, embed_dim=64, drop_path_rate=0.0, **_SWIN_NANO)
