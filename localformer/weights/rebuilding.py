"""Reading the weights that a user names (a run, `hf:REPO` or `timm:NAME`), and rebuilding their classifier."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from localformer.config.options import check_whole_patches
from localformer.config.schema import WindowConfig
from localformer.config.sizes import Size, as_setting, evaluation_crop, image_shape, size_label
from localformer.curves.names import shortest
from localformer.errors import UserError, check_choice
from localformer.provenance.source import IMPORTS, Snapshot, file_and_part, whole_files
from localformer.provenance.versions import Version, other_code
from localformer.runs.folder import RunFolder, weights_file
from localformer.user_modules import imported_sources
from localformer.weights.architecture import Architecture
from localformer.weights.from_hub import read_hub
from localformer.weights.from_timm import read_timm
from localformer.weights.saved import SavedModel, fill, read_checkpoint

log = logging.getLogger(__name__)


def read_saved(
    source: str | Path, keep_layer_scale: bool = False, timm_image_size: Size | None = None
) -> SavedModel:
    """The two options are for public weights that a run starts from. `read_timm` explains the second."""
    kind, _, name = str(source).partition(":")
    if kind == "hf" and name:
        return read_hub(name, keep_layer_scale)
    if kind == "timm" and name:
        return read_timm(name, keep_layer_scale, timm_image_size)
    path = weights_file(source)
    return SavedModel.from_checkpoint(read_checkpoint(path), str(path))


def open_weights(source: str | Path, other_order: bool = False) -> SavedModel:
    """Read weights for inference. Refuse them if a curve no longer gives the order that they were trained on."""
    saved = read_saved(source)
    if saved.changed_orders and not other_order:
        raise UserError(
            f"{saved.source} was trained along another order than today's {', '.join(saved.changed_orders)}, so its "
            "weights are meaningless on it. Restore the curve and any file that it reads: the run's folder has a copy "
            "of your modules in imports/. Or fine-tune the weights with init=. To measure the harm, score them with "
            "other_order=true."
        )
    log_differences(saved)
    return saved


def log_differences(saved: SavedModel) -> None:
    """Say how today's code and today's orders differ from those that trained the weights."""
    if saved.changed_orders:
        log.warning(
            f"Warning: {saved.source} was trained along another order than today's {', '.join(saved.changed_orders)}."
        )
    with suppress(UserError):  # a damaged file beside the weights must not keep them from being used
        record = RunFolder(Path(saved.source).parent).read_record() if saved.dataset else None
        if record and record.version:
            code = record.version.code
            labels = [file_and_part(key)[0].removeprefix(IMPORTS) for key in code if key.startswith(IMPORTS)]
            today = Snapshot().of_files(record.config, imported_sources(labels), whole_files(code))
            if changed := other_code(record.version, Version.of(today), shared_only=True):
                log.warning(
                    f"{saved.source} was trained by earlier code, and runs under today's. What differs: {changed}."
                )


def check_curve(saved: SavedModel, flatten: str | None) -> None:
    architecture = saved.architecture
    if flatten is None or shortest(flatten) == shortest(architecture.curve):
        return
    if architecture.abilities.curve is None:
        raise UserError(f"{saved.source} is not a plain ViT and reads no order. Leave flatten out.")
    if architecture.abilities.depends_on_order:
        raise UserError(
            f"{saved.source} was trained on the {architecture.curve} curve, and its weights are meaningless "
            f"on {flatten}. Leave flatten out, or fine-tune them with init= and flatten={flatten}. To measure "
            "the harm to a classifier, score it with other_order=true."
        )


def check_size(saved: SavedModel, size: Size) -> None:
    if image_shape(size) == saved.preprocessing.shape:
        return
    if not saved.architecture.abilities.resize_methods:
        raise UserError(
            f"{saved.source} works only at the size that it was trained on, {size_label(saved.preprocessing.shape)}. "
            "Only scans, and ViTs and Localformers with tokens=patches, take other sizes."
        )
    _check_resizable(saved.architecture)
    check_whole_patches(saved.source, image_shape(size), image_shape(saved.architecture.skeleton.patch_size))


def _check_resizable(architecture: Architecture) -> None:
    """Refuse a user's model that declares `resize_methods` but lacks what resizing needs."""
    model, methods = architecture.skeleton, architecture.abilities.resize_methods
    needs = {
        "a method set_input_size(size)": callable(getattr(model, "set_input_size", None)),
        "an attribute patch_size": hasattr(model, "patch_size"),
        "an argument resize": architecture.takes(resize=methods[0]),
    }
    if lacking := [need for need, is_met in needs.items() if not is_met]:
        raise UserError(
            f"{architecture.name} has resize_methods, and so says that it can be resized. But it lacks "
            f"{' and '.join(lacking)}. Add what is missing to the model, or remove resize_methods."
        )


def rearranged(saved: SavedModel, flatten: str | None, windows: WindowConfig | None) -> Architecture:
    """The saved architecture on another curve or with other windows, where its weights allow that."""
    check_curve(saved, flatten)
    architecture = saved.architecture
    if windows is not None and windows.window:
        if not architecture.abilities.takes_vit_weights:
            raise UserError(f"{saved.source} is not a plain ViT or a Localformer, so it takes no window.")
        if flatten is None and not architecture.abilities.depends_on_order:
            flatten = "hilbert"  # along zigzag, a window would be a thin strip
    if flatten is not None:
        architecture = architecture.changed(flatten=flatten)
    return architecture.with_windows(windows or WindowConfig())


def crop_at(saved: SavedModel, size: Size) -> float:
    own = saved.preprocessing
    return own.crop if image_shape(size) == own.shape else evaluation_crop(size, own.crop)


def rebuild_classifier(
    saved: SavedModel,
    flatten: str | None = None,
    windows: WindowConfig | None = None,
    image_size: Size | None = None,
    resize: str | None = None,
) -> nn.Module:
    architecture, preprocessing = rearranged(saved, flatten, windows), saved.preprocessing
    # Drawing weights only to replace them takes seconds. An ablation may read them, though.
    if not architecture.ablation and saved.architecture.abilities.takes_vit_weights:
        architecture = architecture.changed(weight_init="skip")
    size = image_size or preprocessing.image_size
    check_size(saved, size)
    takes_any_size = architecture.arguments.get("dynamic_img_size", False)
    resizing = resize is not None or (image_shape(size) != preprocessing.shape and not takes_any_size)
    if resizing:
        methods = architecture.abilities.resize_methods
        check_choice("resize", resize or methods[0], methods)
        architecture = architecture.changed(resize=resize or methods[0])
        if takes_any_size:
            architecture = architecture.changed(dynamic_img_size=False)
    model: Any = architecture.build()
    fill(model, saved.weights, saved.source, "The file, or the model's code, changed after it was written.")
    if resizing:
        model.set_input_size(image_shape(size))
    preprocessing = replace(preprocessing, image_size=as_setting(size), crop=crop_at(saved, size))
    model.classes, model.preprocess = saved.classes, preprocessing
    model.problem_type = saved.problem_type
    model.pretrained_cfg = getattr(model, "pretrained_cfg", {"architecture": architecture.name})
    model.pretrained_cfg.update(  # so that timm's `resolve_model_data_config` gives the same preprocessing
        input_size=(3, *preprocessing.shape),
        mean=tuple(preprocessing.mean),
        std=tuple(preprocessing.std),
        crop_pct=preprocessing.crop,
        crop_mode=preprocessing.crop_mode,
        interpolation=preprocessing.interpolation,
    )
    return model.eval()
