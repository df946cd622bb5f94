"""`init=`: starting a model from other weights. Each change to the weights is logged."""

import fnmatch
import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from localformer.config.families import PRESETS, SWITCHES
from localformer.config.options import Arguments
from localformer.config.schema import DatasetConfig, ModelConfig
from localformer.config.sizes import Size, size_label
from localformer.config.switches import inherited_arguments, model_arguments
from localformer.errors import UserError, require
from localformer.models.layers import resize_positions
from localformer.models.registry import abilities, classifier_names
from localformer.weights.architecture import Architecture
from localformer.weights.rebuilding import log_differences, read_saved
from localformer.weights.saved import SavedModel, fill

log = logging.getLogger(__name__)
AGGREGATOR = "*aggregator.*"  # the names of its weights


def read_init(init: str | None, config: ModelConfig, image_size: Size) -> SavedModel | None:
    if init is None:
        return None
    is_vit = _usual(config).abilities.takes_vit_weights
    saved = read_saved(init, config.layer_scale, timm_image_size=None if is_vit else image_size)
    log_differences(saved)
    return saved


def _usual(config: ModelConfig) -> Architecture:
    """The model at its default size, for looking up its `abilities`."""
    return Architecture(config.name, {"num_classes": 2})


def choose_architecture(
    config: ModelConfig,
    curve: str,
    image_size: Size,
    num_classes: int,
    source: SavedModel | None,
    seed: int = 0,
) -> Architecture:
    """Each argument comes from the settings if given, then from `source`, then from the model's own defaults."""
    for key, own in (("num_classes", num_classes), ("in_chans", 3)):
        require(
            config.extra.get(key, own) == own,
            f"The data sets the model's {key}, to {own}. Drop model.extra.{key}.",
        )
    inherited = {} if source is None else _inherited(config, source)
    others = {"flatten": curve, "img_size": image_size, "num_classes": num_classes, **config.extra}
    arguments = model_arguments(config.name, config.given_switches(), others, inherited)
    architecture = Architecture(config.name, arguments)
    if config.ablation:
        # Not the run's own seed, whose numbers the model's first layers have drawn.
        drawn = source.architecture.ablation_seed if source and source.architecture.ablation else seed ^ 2**31
        architecture = Architecture(config.name, arguments, config.ablation, config.ablation_args, drawn)
    if architecture.arguments.get("window") and curve == "zigzag":
        log.warning(
            "Along zigzag, a window is a thin strip. For a pretrained ViT on large images, use flatten=hilbert. "
            "In a small model that is trained from scratch, we detect no harm from strips (docs/orders.md)."
        )
    loaded = as_loaded(architecture, source)
    if source is not None and config.residual is not False and _adds_aggregator(source, loaded.skeleton):
        # A gain of zero keeps the pretrained function. The fine-tuning recipes were tuned with this initialisation.
        start = architecture.arguments.get("identity_start", False)
        return architecture.changed(residual=True, identity_start=start)
    return architecture


def as_loaded(architecture: Architecture, source: SavedModel | None) -> Architecture:
    """The model that `source` is loaded into. It is ablated afterwards, unless `source` was ablated already."""
    if source is None or (theirs := source.architecture).ablation is None:
        return architecture.unablated
    given = "".join(f" +model.ablation_args.{key}={value}" for key, value in theirs.ablation_args.items())
    require(
        (architecture.ablation, architecture.ablation_args) == (theirs.ablation, theirs.ablation_args),
        f"init={source.source} was trained with an ablation, which its weights keep. "
        f"Give model.ablation={theirs.ablation}{given}.",
    )
    return architecture


def _inherited(config: ModelConfig, source: SavedModel) -> Arguments:
    target, arguments = _usual(config).abilities, source.architecture.arguments
    if target.takes_vit_weights != source.architecture.unablated.abilities.takes_vit_weights:
        kind = "not a plain ViT" if target.takes_vit_weights else "a ViT"
        raise UserError(
            f"init={source.source} is {kind}, so {config.name} cannot start from it. "
            f"Use model=timm model.name={source.architecture.name}."
        )
    is_same_model = source.architecture.name == config.name.partition(".")[0] and not source.is_converted
    if preset := PRESETS.get(config.name):
        is_related = PRESETS.get(source.architecture.name, preset).options is preset.options
        inherited = inherited_arguments(preset, arguments, is_same_model) if is_related else {}
    elif is_same_model:
        inherited = dict(arguments)  # one of timm's models or the user's, as its weights were made
    elif target.takes_vit_weights:  # the user's own variant of our ViT
        inherited = inherited_arguments(PRESETS["localformer_b16"], arguments, is_same_model=False)
        if target.patch_follows_image:
            inherited["patch_size"] = arguments["patch_size"]
    else:
        inherited = {}
    if config.pooling not in (None, inherited.get("global_pool")):
        inherited.pop("fc_norm", None)
    return inherited


def _adds_aggregator(source: SavedModel, model: nn.Module) -> bool:
    ours, theirs = (fnmatch.filter(keys, AGGREGATOR) for keys in (model.state_dict(), source.weights))
    return abilities(model).takes_vit_weights and bool(ours) and not theirs


def pinned(architecture: Architecture, model: Any) -> Architecture:
    """Add the patch size and pooling that the model chose for itself, so that a checkpoint records them."""
    able = abilities(model)
    if able.takes_vit_weights:
        return architecture.changed(patch_size=model.patch_embed.patch_size[0], global_pool=model.global_pool)
    return architecture.changed(patch_size=model.patch_size) if able.patch_follows_image else architecture


def keeps_head(source: SavedModel, classes: Sequence[str]) -> bool:
    return list(classes) in (source.classes, source.wnids or None)


def transfer(
    source: SavedModel, model: nn.Module, architecture: Architecture, classes: Sequence[str]
) -> list[str]:
    """Copy `source` into `model`. A new head is allowed, and for a ViT a new aggregator. A position table is resized.

    Any other misfit is an error. Returns the new layers below the head.
    """
    log.info(f"Starting from {source.source}")
    weights, fresh, before = dict(source.weights), model.state_dict(), source.architecture
    if before.curve != architecture.curve and before.abilities.depends_on_order:
        log.warning(
            f"These weights were trained on the {before.curve} curve, and training continues on {architecture.curve}."
        )
    was, now = (side.arguments.get("tokens", "patches") for side in (before, architecture))
    if was != now:
        log.warning(f"These weights were trained on {was}, and training continues on {now}.")
    if not keeps_head(source, classes):
        for name in {*classifier_names(model), *classifier_names(before.skeleton)}:
            _renew(weights, fresh, f"{name}.*")
        log.warning(
            f"The head is new: {len(classes)} classes, where the weights had {len(source.classes) or 'none'}."
            if classes
            else "The classification head is dropped."
        )
    if adds_aggregator := _adds_aggregator(source, model):
        _renew(weights, fresh, AGGREGATOR)
        start = " It is residual, with a gain that starts at zero."
        log.warning(f"The token aggregator is new.{start if architecture.arguments.get('residual') else ''}")
    if abilities(model).has_position_table:
        _follow_pooling(weights, fresh)
        _resize_table(weights, before, model)
    fill(model, weights, source.source, _advice(before, architecture))
    return ["aggregator"] if adds_aggregator else []


def _advice(theirs: Architecture, ours: Architecture) -> str:
    """For weights that do not fit: the settings in which their model differs."""
    preset = PRESETS.get(theirs.name)
    switches = [
        f"model.{name}={value}"
        for name, option in SWITCHES.items()
        if option.weights_depend
        and (value := theirs.arguments.get(option.argument, preset and preset.default(option))) is not None
        and value != ours.arguments.get(option.argument, preset and preset.default(option))
    ]
    if theirs.name != ours.name:
        return f"They are from {' '.join([f'model={theirs.name}', *switches])}. Use those settings."
    return f"They need {' '.join(switches) or theirs.arguments}."


def _renew(weights: dict[str, Tensor], fresh: dict[str, Tensor], pattern: str) -> None:
    for key in fnmatch.filter(weights, pattern):
        del weights[key]
    weights.update({key: fresh[key] for key in fnmatch.filter(fresh, pattern)})


def _follow_pooling(weights: dict[str, Tensor], fresh: dict[str, Tensor]) -> None:
    """Rename or drop the final norm. In timm it is `norm` before token pooling, and `fc_norm` after average pooling."""
    for old, new in (("norm", "fc_norm"), ("fc_norm", "norm")):
        if f"{old}.weight" in weights and f"{old}.weight" not in fresh:
            moved = {f"{new}.{part}": weights.pop(f"{old}.{part}") for part in ("weight", "bias")}
            if f"{new}.weight" in fresh:
                weights.update(moved)
                log.warning("The pooling changes, and the final norm moves with it.")
            else:
                log.warning("The final norm is dropped.")
            return


def _resize_table(weights: dict[str, Tensor], source: Architecture, model: Any) -> None:
    old, new = source.skeleton.patch_embed.grid_size, model.patch_embed.grid_size
    if old != new and "pos_embed" in weights:
        table = weights["pos_embed"]
        weights["pos_embed"] = resize_positions(table, old, new, model.resize, model.curve, model.antialias)
        log.info(
            f"The position table is resized from {size_label(old)} to {size_label(new)}, by {model.resize}."
        )


def normalization(dataset: DatasetConfig, source: SavedModel | None) -> Arguments:
    """The mean and std to train with: those of `source`, unless the user gave their own."""
    own = {"mean": tuple(dataset.mean), "std": tuple(dataset.std)}
    if source is None or dataset.own_normalization:
        return own
    theirs = {"mean": tuple(source.preprocessing.mean), "std": tuple(source.preprocessing.std)}
    if theirs != own:
        log.info(
            f"Images are normalised as for these weights, by mean {theirs['mean']} and std {theirs['std']}. "
            "dataset.own_normalization=true uses the dataset's."
        )
    return theirs
