"""Refusing impossible settings at once, before torch is loaded or a job is queued."""

import math
import re
from collections.abc import Collection
from functools import cache
from operator import attrgetter
from pathlib import Path

import yaml

from localformer.config.families import PRESETS, SWITCHES
from localformer.config.identity import OWN_DATA
from localformer.config.options import WINDOW_KEYS, declared
from localformer.config.options import check_windows as check_window_arguments
from localformer.config.schema import (
    AugmentConfig,
    ClassificationConfig,
    EvaluationConfig,
    FeaturesConfig,
    JobConfig,
    PredictConfig,
    RunConfig,
    SegmentationConfig,
    SegmentationData,
    TestConfig,
    WindowConfig,
)
from localformer.config.site import minutes
from localformer.config.sizes import image_shape
from localformer.config.switches import model_arguments
from localformer.curves.names import BUILT_IN, in_turn, is_provided, split_name
from localformer.errors import UserError, check_choice, check_range, require, suggest
from localformer.files import Json
from localformer.user_modules import find_user_code

# The inclusive range of each number. Upper limits are far above real use and only catch typos.
RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**32 - 1),
    "dataset.eval_crop": (0.1, 1),
    "optimizer.lr": (1e-12, math.inf),
    "optimizer.warmup_lr": (0, math.inf),
    "optimizer.min_lr": (0, math.inf),
    "optimizer.weight_decay": (0, math.inf),
    "optimizer.momentum": (0, 0.9999),
    "optimizer.clip_norm": (1e-12, math.inf),
    "optimizer.layer_decay": (0.01, 1),
    "train.epochs": (1, 10**6),
    "train.max_steps": (1, 10**9),
    "train.warmup_epochs": (0, 10**6),
    "train.warmup_steps": (0, 10**9),
    "train.batch_size": (1, 2**20),
    "train.micro_batch_size": (1, 2**20),
    "train.ema": (0.01, 0.9999999),
    "train.devices": (1, 64),
    "train.workers": (0, 256),
    "train.checkpoint_every": (1, math.inf),
    "train.keep_checkpoints": (0, 1000),
    "train.eval_every": (1, math.inf),
    "train.log_every": (1, math.inf),
}
CLASSIFICATION_RANGES: dict[str, tuple[float, float]] = {
    "dataset.holdout": (0, 0.9),
    "augment.padding": (0, 1024),
    "augment.erasing": (0, 1),
    "augment.mixup": (0, 100),
    "augment.cutmix": (0, 100),
    "augment.smoothing": (0, 0.99),
    "augment.repeats": (1, 64),
}
SEGMENTATION_RANGES: dict[str, tuple[float, float]] = {
    "dataset.num_classes": (2, 254),
    "dataset.ignore_index": (-1, 2**16 - 1),
    "augment.max_class_share": (0.01, 1),
    "head.channels": (1, 8192),
    "head.auxiliary_channels": (1, 8192),
    "head.auxiliary_weight": (0, 100),
}
SLURM_RANGES: dict[str, tuple[float, float]] = {
    "slurm.nodes": (1, 1024),
    "slurm.gpus": (0, 64),
    "slurm.cpus": (1, 4096),
    "slurm.memory_gb": (1, 10**5),
    "slurm.throttle": (1, 10**5),
}
CHOICES = {
    "dataset.split": ("content", "name"),
    "optimizer.name": ("adamw", "muon", "sgd"),
    "optimizer.decay": ("cosine", "linear"),
    "train.precision": ("auto", "bf16", "fp16", "fp32"),
    "wandb.mode": ("disabled", "online", "offline"),
}
MAX_SIDE = 4096
MAX_TOKENS = 40_000  # for training with full attention, whose cost grows with their square


def check_ranges(config: object, ranges: dict[str, tuple[float, float]]) -> None:
    for key, (low, high) in ranges.items():
        check_range(key, attrgetter(key)(config), low, high)


def check(config: JobConfig) -> None:
    """Raise a `UserError` for the first setting, or combination of settings, that cannot work."""
    check_ranges(config, SLURM_RANGES)
    minutes(config.slurm.time)
    if isinstance(config, RunConfig):
        _check_run(config)
    elif isinstance(config, EvaluationConfig):
        _check_evaluation(config)


def _check_evaluation(config: EvaluationConfig) -> None:
    check_ranges(config, {"batch_size": (1, 2**16), "devices": (1, 64), "workers": (0, 256)})
    check_choice("precision", config.precision, CHOICES["train.precision"])
    require(
        all(1 <= size <= MAX_SIDE for size in config.sizes),
        f"sizes={config.sizes} needs image sides from 1 to {MAX_SIDE}, such as sizes=[224,384].",
    )
    for curve in config.curves:
        check_curve_name(curve, config.imports)
    check_windows(config.model)
    _check_test(config.test, MAX_SIDE)
    _check_pixel_range("dataset.pixel_range", config.dataset.pixel_range)
    require(config.resize, "resize is empty. Give resize=[grid,sequence], or one of the two.")
    for method in config.resize:
        check_choice("resize", method, SWITCHES["resize"].choices)


def _check_run(config: RunConfig) -> None:
    check_ranges(config, RANGES)
    for key, known in CHOICES.items():
        if (value := attrgetter(key)(config)) is not None:
            check_choice(key, value, known)
    require(
        config.dataset.root or config.dataset.name not in OWN_DATA,
        f"dataset={config.dataset.name} needs dataset.root=FOLDER, the folder of your images.",
    )
    require(
        config.dataset.split is None or config.dataset.name in OWN_DATA,
        f"dataset.split is for your own images, and dataset={config.dataset.name} keeps its splits. Drop it.",
    )
    check_curve_name(config.flatten.name, config.imports)
    check_image_size("dataset.image_size", config.dataset.image_size)
    _check_pixel_range("dataset.pixel_range", config.dataset.pixel_range)
    _check_model(config)
    _check_ablation(config)
    _check_training(config)
    for key, values in (("mean", config.dataset.mean), ("std", config.dataset.std)):
        require(len(values) == 3, f"dataset.{key} needs three numbers: red, green and blue.")
    require(min(config.dataset.std) > 0, "dataset.std needs numbers above 0.")
    if isinstance(config, ClassificationConfig):
        check_ranges(config, CLASSIFICATION_RANGES)
        _check_augment(config.augment)
    elif isinstance(config, SegmentationConfig):
        _check_segmentation(config)


NOTHING_TO_MIX = (
    "Mixup and CutMix pair the images of a micro-batch, so they would mix nothing. Raise train.micro_batch_size or "
    "train.batch_size, use fewer devices, or set augment.mixup=0 augment.cutmix=0."
)


def check_new_run(config: RunConfig) -> None:
    """Refuse settings that would not do what they say. A run that has begun with them may still finish."""
    if not isinstance(config, ClassificationConfig):
        return
    augment, train = config.augment, config.train
    # timm takes the first mmax, and the last of any other key.
    parts = re.findall(r"-([a-z]+)([\d.]+)", augment.rand_augment or "")
    magnitude, limit = int(dict(parts).get("m", 10)), int(dict(parts[::-1]).get("mmax", 10))
    require(
        magnitude <= limit,
        f"timm would clip the magnitude of augment.rand_augment={augment.rand_augment} from {magnitude} to {limit}. "
        f"Lower m, or raise that limit with mmax, as in rand-m{magnitude}-mmax{magnitude}.",
    )
    if (augment.mixup or augment.cutmix) and min(train.batch_size, train.micro_batch_size) <= 1:
        raise UserError(f"A micro-batch has one image. {NOTHING_TO_MIX}")


def check_prediction(config: PredictConfig) -> None:
    require(config.out or config.features, "Give out=..., or features=FILE.npy. --help has examples.")
    check_ranges(config, {"batch_size": (1, 2**16), "top_k": (1, 10**5)})
    _check_test(config.test, MAX_SIDE)
    check_windows(config.model)
    _check_pixel_range("pixel_range", config.pixel_range)
    if config.flatten is not None:
        check_curve_name(config.flatten, config.imports)
    if config.image_size is not None:
        check_image_size("image_size", config.image_size)


def check_features(config: FeaturesConfig) -> None:
    check_choice("method", config.method, ("tiles", "windows", "full"))
    check_ranges(config, {"scale": (0.001, 16), "longest_side": (1, 2**16), "tile": (1, 2**16)})
    require(config.scale is None or config.longest_side is None, "Give scale or longest_side, not both.")
    if config.tile is not None and config.method != "tiles":
        raise UserError("tile is for method=tiles. Drop tile, or set that method.")
    require(
        config.model == WindowConfig() or config.method == "windows",
        "model.window, model.pool and model.keys are for method=windows. Set that method, or drop these keys.",
    )
    require(config.model.window != 0, "model.window=0 is full attention. Write method=full.")
    check_windows(config.model)
    _check_pixel_range("pixel_range", config.pixel_range)


def check_curve_name(curves: str, imports: Collection[str]) -> None:
    """A curve from the user's modules cannot be checked here, because importing them loads torch."""
    for name in in_turn(curves):
        base, known = split_name(name).base, sorted({*BUILT_IN, *choices("flatten")})
        require(
            imports or base in known or is_provided(base),
            f"There is no flatten={name}.{suggest(name, known)} Choose from {', '.join(known)}. "
            "For a curve of your own, add imports=[MODULE].",
        )


def check_image_size(key: str, size: object) -> None:
    sides = size if isinstance(size, list | tuple) and len(size) == 2 else [size]
    require(
        all(type(side) is int and 1 <= side <= MAX_SIDE for side in sides),
        f"{key}={size} is out of range. Give a side from 1 to {MAX_SIDE}, or [height,width].",
    )


def _check_pixel_range(key: str, limits: list[float] | None) -> None:
    require(
        limits is None or (len(limits) == 2 and -math.inf < limits[0] < limits[1] < math.inf),
        f"{key} needs the values of black and of white, such as [0,4095] or [0,1].",
    )


def check_windows(model: WindowConfig) -> None:
    """Check the window settings before the checkpoint is read. The checkpoint may supply `window`."""
    for key in WINDOW_KEYS:
        SWITCHES[key].check(f"model.{key}", getattr(model, key))
    require(model.pool is None or model.keys is None, "Give model.pool or model.keys, not both.")
    if model.window:
        check_window_arguments(model.window, model.pool or 0, model.keys)


def _check_test(test: TestConfig, window: int) -> None:
    check_choice("test.mode", test.mode or "whole", ("whole", "slide"))
    require(
        test.stride is None or 1 <= test.stride <= window,
        f"test.stride={test.stride} is out of range. Give a number from 1 to the window's side, {window}.",
    )


def _check_segmentation(config: SegmentationConfig) -> None:
    dataset, ratio = config.dataset, config.augment.ratio
    _check_mask_colors(dataset)
    require(dataset.num_classes is not None, "Give dataset.num_classes=N, not counting the ignored label.")
    check_ranges(config, SEGMENTATION_RANGES)
    _check_test(config.test, min(image_shape(dataset.image_size)))
    check_choice("dataset.mask_orientation", dataset.mask_orientation or "upright", ("upright", "stored"))
    values = dataset.mask_values
    is_one_each = len(values) == len(set(values)) == dataset.num_classes and set(values) <= set(range(256))
    require(
        not values or (is_one_each and not dataset.reduce_zero_label),
        f"dataset.mask_values needs {dataset.num_classes} different values from 0 to 255, one for each class, "
        "and dataset.reduce_zero_label=false.",
    )
    require(not config.train.fit_head, "train.fit_head is for classification. Drop it.")
    require(config.model.tokens != "runs", "model.tokens=runs is for classification at one size. Drop it.")
    require(
        not dataset.classes or len(dataset.classes) == len(set(dataset.classes)) == dataset.num_classes,
        f"dataset.classes needs {dataset.num_classes} different names, one for each of dataset.num_classes.",
    )
    require(
        len(dataset.scale) == 2 and all(8 <= side <= 16384 for side in dataset.scale),
        "dataset.scale needs the longer and the shorter side, each from 8 to 16384, such as [2048,512].",
    )
    require(
        len(ratio) == 2 and 0.1 <= ratio[0] <= ratio[1] <= 10,
        "augment.ratio needs the minimum and maximum scale factor, from 0.1 to 10, such as [0.5,2].",
    )
    require(len(config.head.blocks) in (0, 4), "head.blocks needs four blocks, such as [2,5,8,11].")


def _check_mask_colors(dataset: SegmentationData) -> None:
    colors = [*dataset.mask_colors, *dataset.ignore_colors]
    for color in colors:
        require(
            re.fullmatch(r"#[0-9A-F]{6}|transparent", color) and colors.count(color) == 1,
            f"dataset.mask_colors and dataset.ignore_colors list {color}. Give each colour once, as #RRGGBB.",
        )
    has_values = dataset.mask_values or dataset.reduce_zero_label
    require(
        not colors or (len(dataset.mask_colors) == dataset.num_classes and not has_values),
        "dataset.mask_colors needs one colour for each of dataset.num_classes, not counting "
        "dataset.ignore_colors. It replaces dataset.mask_values and dataset.reduce_zero_label.",
    )


def _check_model(config: RunConfig) -> None:
    model, shape = config.model, image_shape(config.dataset.image_size)
    require(
        re.fullmatch(r"[\w.-]+", model.name),
        f"model.name={model.name} is not the name of a model. Give one of timm.list_models(), such as "
        "resnet18. Weights come from init=, as in init=timm:resnet18.a1_in1k.",
    )
    given, preset = model.given_switches(), PRESETS.get(model.name)
    if config.init and not config.init.startswith("hf:") and model.window is None:
        check_windows(model)  # the checkpoint may supply the window that pool and keys need
        given = {key: value for key, value in given.items() if key not in ("pool", "keys")}
    arguments = model_arguments(model.name, given, {"img_size": shape, **model.extra}, inherited={})
    if preset is None:
        return
    require(
        preset.options.is_backbone or config.task != "segmentation",
        f"{model.name} gives no feature maps for segmentation. Choose a vit_*, a localformer_* or a scan_*.",
    )
    curves = in_turn(config.flatten.name)
    # The `init` checkpoint may have windowed attention, which accepts several curves.
    require(
        len(curves) == 1 or config.init or preset.options.takes_several_curves(arguments),
        f"{model.name} reads one order, so it cannot take flatten={config.flatten.name}. Give one curve, such as "
        f"{curves[0]}. A scan_* takes several in turn, and so does a ViT with model.window.",
    )
    if config.init and "patch_size" not in preset.arguments | arguments:
        return  # the checkpoint sets the patch size
    patch = image_shape(preset.complete(arguments)["patch_size"])
    tokens = math.prod(shape) // math.prod(patch)
    require(
        "window" not in declared(preset.options) or arguments.get("window") or tokens <= MAX_TOKENS,
        f"dataset.image_size={config.dataset.image_size} gives {model.name} {tokens:,} tokens, and training "
        f"with full attention takes up to {MAX_TOKENS:,}. Lower the size, or add model.window=256 flatten=hilbert.",
    )


def _check_ablation(config: RunConfig) -> None:
    """Only the text of the user's modules is searched, because importing them loads torch."""
    if (name := config.model.ablation) is None:
        return require(
            not config.model.ablation_args,
            "model.ablation_args needs model.ablation. Train the baseline by a command without them.",
        )
    text = b"\n".join(each.source for each in find_user_code(config.imports).modules).decode(errors="replace")
    is_named = name in re.findall(r"\w+", text) or ".__name__" in text
    known = re.findall(r"ablation\s+def (\w+)", text)
    require(
        name.isidentifier() and is_named,
        f"There is no model.ablation={name} in imports=[{','.join(config.imports)}].{suggest(name, known)} Give "
        "the file that has its function, as in imports=[ideas.py]. The baseline is model.ablation=null.",
    )


def _check_training(config: RunConfig) -> None:
    train, optimizer = config.train, config.optimizer
    require(train.epochs or train.max_steps, "The run has no end. Set train.epochs or train.max_steps.")
    require(
        train.batch_size >= (train.devices or 1),
        f"train.batch_size={train.batch_size} is the global batch, too small for "
        f"train.devices={train.devices}. Raise train.batch_size or lower train.devices.",
    )
    for key, rate in (("min_lr", optimizer.min_lr), ("warmup_lr", optimizer.warmup_lr)):
        require(
            rate <= optimizer.lr,
            f"optimizer.{key}={rate} is above optimizer.lr={optimizer.lr}. Lower optimizer.{key} too.",
        )
    require(
        len(optimizer.betas) == 2 and all(0 <= beta < 1 for beta in optimizer.betas),
        "optimizer.betas needs two numbers from 0 to below 1, such as [0.9,0.999].",
    )
    for name, group in optimizer.groups.items():
        require(
            group.lr_scale >= 0 and (group.weight_decay or 0) >= 0,
            f"optimizer.groups.{name} needs an lr_scale and a weight_decay of at least 0.",
        )


def _check_augment(augment: AugmentConfig) -> None:
    area = augment.crop_area
    require(
        area is None or (len(area) == 2 and 0 < area[0] <= area[1] <= 1),
        "augment.crop_area needs the minimum and maximum fraction of the area to keep, such as [0.08,1], or null.",
    )
    require(
        augment.rand_augment is None
        or re.fullmatch(r"rand(-(m|n|mmax|inc)\d+|-(mstd|p)\d+(\.\d+)?)*", augment.rand_augment),
        f"augment.rand_augment={augment.rand_augment} is not understood. Write it as rand-m9-mstd0.5-inc1.",
    )


CONFIG_FOLDER = Path(__file__).parents[1] / "conf"


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIG_FOLDER / group).glob("*.yaml"))


@cache
def read_choice(group: str, name: str) -> Json:
    """The content of `conf/GROUP/NAME.yaml`, or nothing if there is no such file."""
    if name not in choices(group):
        return {}
    return yaml.safe_load((CONFIG_FOLDER / group / f"{name}.yaml").read_bytes()) or {}


def serves(command: str, group: str, choice: str) -> bool:
    """Whether `command` accepts `group=choice`. Both tasks share the folders in `conf/`."""
    if group == "model":
        return command != "train_seg" or choice not in PRESETS or PRESETS[choice].options.is_backbone
    if group in ("dataset", "experiment"):
        return (read_choice(group, choice).get("task") == "segmentation") == (command == "train_seg")
    return True
