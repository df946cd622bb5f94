"""`timm:NAME`: any of timm's pretrained models. A plain ViT becomes one of ours, and so fits every curve."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import infer_imagenet_subset, resolve_model_data_config
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from localformer.data.preprocessing import Preprocessing
from localformer.errors import UserError
from localformer.weights.public import fold_layer_scale, imagenet_classes, plain_vit
from localformer.weights.saved import Architecture, SavedModel


def read_timm(name: str) -> SavedModel:
    """`name` is anything that `timm.create_model` takes, such as resnet50.a1_in1k or local-dir:FOLDER."""
    try:
        model: Any = timm.create_model(name, pretrained=True).eval()
    except Exception as error:  # an unknown name, or any of the hub client's errors
        raise UserError(
            f"Cannot get timm:{name}: {str(error).strip().splitlines()[0]}\n"
            "timm.list_pretrained() has the names. Where compute nodes have no network, load it once on the login node."
        ) from error
    data = resolve_model_data_config(model)
    side, squash = data["input_size"][-1], data["crop_mode"] == "squash"
    preprocessing = Preprocessing(
        side, data["crop_pct"], data["mean"], data["std"], data["interpolation"], squash
    )
    classes = model.pretrained_cfg.get("label_names") or [str(i) for i in range(model.num_classes)]
    wnids: list[str] = []
    if not model.pretrained_cfg.get("label_names") and infer_imagenet_subset(model) == "imagenet-1k":
        classes, wnids = imagenet_classes()
    foreign = Architecture(f"timm:{name}", {"flatten": "zigzag", "num_classes": model.num_classes})
    architecture, weights = _as_ours(model) or (foreign, model.state_dict())
    return SavedModel(f"timm:{name}", "classification", architecture, preprocessing, classes, weights, wnids)


@torch.no_grad()
def _as_ours(model: Any) -> tuple[Architecture, dict[str, Tensor]] | None:
    """timm's ViT has dozens of variants. One counts as plain if our model, with its weights, gives its output."""
    if type(model) is not VisionTransformer or model.pos_embed is None:
        return None
    weights = dict(model.state_dict())
    try:
        fold_layer_scale(weights)
        if model.no_embed_class:
            weights["pos_embed"] = F.pad(weights["pos_embed"], (0, 0, 1, 0))
        vit: Any = model
        block, side = vit.blocks[0], vit.patch_embed.img_size[0]
        architecture = plain_vit(
            img_size=side,
            patch_size=vit.patch_embed.patch_size[0],
            embed_dim=vit.embed_dim,
            depth=len(vit.blocks),
            num_heads=block.attn.num_heads,
            mlp_ratio=block.mlp.fc1.out_features / vit.embed_dim,
            num_classes=vit.num_classes,
            global_pool=vit.global_pool,
            fc_norm="fc_norm.weight" in weights,
            norm_eps=block.norm1.eps,
        )
        ours = architecture.build().eval()
        ours.load_state_dict(weights)
        probe = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
        return (architecture, weights) if torch.allclose(ours(probe), model(probe), atol=1e-3) else None
    except (AttributeError, KeyError, RuntimeError, UserError):
        return None
