"""A classifier from its saved weights."""

from typing import Any

from torch import nn

from localformer.errors import UserError
from localformer.weights.saved import SavedModel, fill


def check_curve(saved: SavedModel, flatten: str | None) -> None:
    architecture = saved.architecture
    if flatten not in (None, "zigzag") and architecture.name.startswith("timm:"):
        raise UserError(
            f"{saved.source} is not a plain ViT, so it cannot be put on a curve. Leave flatten out."
        )
    if flatten not in (None, architecture.curve) and not architecture.fits_every_curve:
        raise UserError(
            f"{saved.source} was trained on the {architecture.curve} curve, and its weights are meaningless "
            f"on {flatten}. Leave flatten out, or fine-tune them with init= and flatten={flatten}."
        )


def rebuild_classifier(saved: SavedModel, flatten: str | None = None, **changes: Any) -> nn.Module:
    architecture, preprocessing = saved.architecture, saved.preprocessing
    check_curve(saved, flatten)
    if architecture.is_vit:  # drawing weights only to replace them takes seconds at full size
        changes["weight_init"] = "skip"
    model: Any = architecture.changed(flatten=flatten or architecture.curve, **changes).build()
    fill(model, saved.weights, saved.source, "The file was changed after it was written.")
    model.classes, model.preprocess = saved.classes, preprocessing
    model.pretrained_cfg.update(  # so that timm's `resolve_model_data_config` gives the same preprocessing
        mean=tuple(preprocessing.mean),
        std=tuple(preprocessing.std),
        crop_pct=preprocessing.crop,
        crop_mode="squash" if preprocessing.squash else "center",
        interpolation=preprocessing.interpolation,
    )
    return model.eval()
