"""`init=`: starting a model from other weights. Every change to them is said aloud."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from localformer.config.schema import ModelConfig
from localformer.errors import UserError
from localformer.models.positions import resize_positions
from localformer.weights.saved import Architecture, SavedModel, fill

log = logging.getLogger(__name__)

# What weights assume of their model. Unless the settings say otherwise, these follow `init`.
INHERITED = ("global_pool", "fc_norm", "norm_eps", "antialias", "num_heads", "residual")


def choose_architecture(
    config: ModelConfig, curve: str, image_size: int, num_classes: int, source: SavedModel | None
) -> Architecture:
    """Arguments that the settings leave open are left to `source`, and then to the model's name."""
    arguments: dict[str, Any] = {"flatten": curve, "img_size": image_size, "num_classes": num_classes}
    if source is not None:
        if source.architecture.name.startswith("timm:"):
            raise UserError(
                f"init={source.source} is not a plain ViT, so none of our models can start from it."
            )
        inherited = source.architecture.arguments
        if source.architecture.is_vit and not config.name.startswith(("vit_", "localformer_")):
            raise UserError(f"init={source.source} is a ViT, which {config.name} cannot start from.")
        keys = [*INHERITED, "patch_size"] if config.name.endswith("nano") else INHERITED
        arguments |= {key: inherited[key] for key in keys if key in inherited}
        if config.pooling not in (None, arguments.get("global_pool")):
            arguments.pop("fc_norm", None)
    chosen = {
        "drop_path_rate": config.drop_path or None,
        "patch_size": config.patch_size,
        "global_pool": config.pooling,
        "aggregator": config.aggregator,
        "pointwise": config.pointwise or None,
        "tokens": None if config.tokens == "patches" else config.tokens,
        "resize": None if config.resize == "grid" else config.resize,
    }
    arguments |= {key: value for key, value in chosen.items() if value is not None} | config.extra
    architecture = Architecture(config.name, arguments)
    if source is not None and architecture.has_aggregator and not source.architecture.has_aggregator:
        return architecture.changed(residual=True)
    return architecture


def pinned(architecture: Architecture, model: Any) -> Architecture:
    """With the choices that the model made for itself written out, for a checkpoint to record."""
    pooling = {"global_pool": model.global_pool} if architecture.is_vit else {}
    return architecture.changed(patch_size=model.patch_size, **pooling)


def transfer(
    source: SavedModel, model: nn.Module, architecture: Architecture, classes: Sequence[str]
) -> None:
    """Copy `source` into `model`. A new head, aggregator or image size is allowed; any other misfit is an error."""
    log.info(f"Starting from {source.source}")
    weights, fresh = dict(source.weights), model.state_dict()
    if source.architecture.curve != architecture.curve and not source.architecture.fits_every_curve:
        log.warning(
            f"These weights were trained on the {source.architecture.curve} curve, and go on with {architecture.curve}."
        )
    was, now = (side.arguments.get("tokens", "patches") for side in (source.architecture, architecture))
    if was != now:
        log.warning(f"These weights were trained on {was}, and go on with {now}.")
    if list(classes) not in (source.classes, source.wnids or None):
        _renew(weights, fresh, "head.")
        log.warning(
            f"The head is new: {len(classes)} classes, where the weights had {len(source.classes) or 'none'}."
            if classes
            else "The classification head is dropped."
        )
    if architecture.has_aggregator and not source.architecture.has_aggregator:
        _renew(weights, fresh, "aggregator.")
        log.warning("The token aggregator is new. It is residual, with a gain that starts at zero.")
    if architecture.is_vit and source.architecture.is_vit:
        _follow_pooling(weights, fresh)
        _resize_table(weights, source.architecture, model, architecture)
    patch = source.architecture.arguments["patch_size"]
    fix = f"They are from model={source.architecture.name} with model.patch_size={patch}. Choose those."
    fill(model, weights, source.source, fix)


def _renew(weights: dict[str, Tensor], fresh: dict[str, Tensor], prefix: str) -> None:
    for key in [key for key in weights if key.startswith(prefix)]:
        del weights[key]
    weights.update({key: value for key, value in fresh.items() if key.startswith(prefix)})


def _follow_pooling(weights: dict[str, Tensor], fresh: dict[str, Tensor]) -> None:
    """timm's final norm comes before token pooling, and after average pooling under another name."""
    for old, new in (("norm", "fc_norm"), ("fc_norm", "norm")):
        if f"{old}.weight" in weights and f"{old}.weight" not in fresh:
            moved = {f"{new}.{part}": weights.pop(f"{old}.{part}") for part in ("weight", "bias")}
            kept = f"{new}.weight" in fresh
            weights.update(moved if kept else {})
            log.warning(
                "The pooling changes, and the final norm moves with it."
                if kept
                else "The final norm is dropped."
            )
            return


def _resize_table(weights: dict[str, Tensor], source: Architecture, model: Any, target: Architecture) -> None:
    old, new = source.arguments["img_size"] // source.arguments["patch_size"], model.patch_embed.grid_size
    if (old, old) != new:
        weights["pos_embed"] = resize_positions(
            weights["pos_embed"], (old, old), new, model.resize, target.curve, model.antialias
        )
        log.info(f"The position table is resized from {old}x{old} to {new[0]}x{new[1]}, by {model.resize}.")
