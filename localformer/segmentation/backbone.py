"""A ViT or Localformer as an mmseg backbone."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from localformer.config.schema import ModelConfig
from localformer.config.sizes import Size
from localformer.errors import UserError
from localformer.runs.trained_curve import trained_curve
from localformer.weights.architecture import DEFAULT_CURVE, Architecture
from localformer.weights.sources import read_saved
from localformer.weights.transfer import choose_architecture, pinned, transfer


def check_backbone(name: str) -> str:
    """Returns the model's own curve."""
    able = Architecture(name, {"num_classes": 0}).abilities
    if not able.gives_feature_maps:
        raise UserError(f"{name} gives no feature maps for segmentation. Choose a vit_* or a localformer_*.")
    return able.curve or DEFAULT_CURVE


@MODELS.register_module()
class LocalformerBackbone(nn.Module):
    """[B, 3, H, W] -> one map [B, C, H / patch, W / patch] for each tapped block, at any image size.

    Args:
        model_name: any `vit_*` or `localformer_*`.
        flatten: the curve; by default that of `init`, or else hilbert for a Localformer and zigzag for a ViT.
        img_size: the side that the position table is made for. At others it is resized by "grid".
        out_indices: the blocks to tap; by default the last of each quarter.
        init: a classification run, "hf:REPO" or "timm:NAME" to start from.
        **arguments: for `timm.create_model`, such as `drop_path_rate`.
    """

    def __init__(
        self,
        model_name: str = "localformer_b16",
        flatten: str | None = None,
        img_size: Size = 512,
        out_indices: Sequence[int] = (),
        init: str | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        own_curve = check_backbone(model_name)
        curve = flatten or (init and trained_curve(init)) or own_curve
        source = read_saved(init) if init else None
        # No head and no final norm: DDP stops on parameters that take no part.
        own = {**arguments, "num_classes": 0, "final_norm": False, "dynamic_img_size": True}
        architecture = choose_architecture(
            ModelConfig(name=model_name, extra=own), curve, img_size, 0, source
        )
        vit: Any = architecture.build()
        self.vit, self.architecture = vit, pinned(architecture, vit)
        if source is not None:
            transfer(source, vit, architecture, [])
        depth = len(vit.blocks)
        self.out_indices = list(out_indices) or sorted(
            {max(depth * quarter // 4, 1) - 1 for quarter in (1, 2, 3, 4)}
        )
        if self.out_indices != sorted(set(self.out_indices) & set(range(depth))):
            raise UserError(
                f"The blocks to tap, {self.out_indices}, must rise from 0 to {depth - 1} at most."
            )
        vit.blocks[self.out_indices[-1] + 1 :].requires_grad_(False)

    def init_weights(self) -> None:
        """mmseg calls this after building. The weights are ready, and drawing them again would erase `init`."""

    def grid(self, shape: Sequence[int]) -> tuple[int, int]:
        """The patches of an image of this height and width."""
        patch = self.vit.patch_embed.patch_size[0]
        rows, columns = (torch.sym_max((side + patch // 2) // patch, 2) for side in shape)
        return rows, columns

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # Stretched to whole patches. Padding would shift the maps against the image when a head enlarges them.
        size = [count * self.vit.patch_embed.patch_size[0] for count in self.grid(images.shape[-2:])]
        if torch.compiler.is_exporting() or size != list(
            images.shape[-2:]
        ):  # an export serves other sizes too
            images = F.interpolate(images, size, mode="bilinear")
        return tuple(
            self.vit.forward_intermediates(images, self.out_indices, intermediates_only=True, stop_early=True)
        )
