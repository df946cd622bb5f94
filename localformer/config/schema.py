"""Every setting, with its type and meaning. The values that recipes give them are in `conf/`.

A run is identified by the settings that differ from the defaults in this file (see `identity.py`). So a
default here never changes, and a new setting gets the default that keeps the old behaviour. A setting is
part of that identity unless it is declared with `runtime`, `scoring` or `cells`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, get_args

from omegaconf import MISSING

from localformer.config.families import SWITCHES


def _with_role(role: str, default: object) -> Any:
    if callable(default):
        return field(default_factory=default, metadata={"role": role})
    return field(default=default, metadata={"role": role})


def runtime(default: object) -> Any:
    """A setting that says where or how fast a job runs. It may change when the job resumes."""
    return _with_role("runtime", default)


def scoring(default: object) -> Any:
    """A setting that changes the score but not the weights. A finished run is scored again, not retrained."""
    return _with_role("scoring", default)


def cells(default: object) -> Any:
    """A list of values that an evaluation covers. A later command can add values, and finished scores are kept."""
    return _with_role("cells", default)


@dataclass
class WindowConfig:
    """Attention in windows, as `WindowOptions` explains it. Null: as the weights were trained."""

    window: int | None = None
    pool: int | None = None
    keys: int | None = None


@dataclass
class ModelConfig(WindowConfig):
    """`options.py` and `families/` explain the switches. Null takes the value from `init`, or else from the preset."""

    patch_size: int | None = None
    drop_path: float | None = None
    taps: str | None = None
    kernel: int | None = None
    tokens: str | None = None
    resize: str | None = None
    aggregator: bool | None = None
    pointwise: bool | None = None
    residual: bool | None = None
    identity_start: bool | None = None
    every_block: bool | None = None
    pooling: str | None = None
    sincos_start: bool | None = None
    merge: str | None = None
    grid_conv: bool | None = None
    scan: bool | None = None
    merge_curves: bool | None = None
    by_direction: bool | None = None
    name: str = MISSING  # any name that timm.create_model knows
    layer_scale: bool = False  # keeps the LayerScale of public weights as parameters, and does not fold it
    extra: dict[str, Any] = field(default_factory=dict)  # further arguments of timm.create_model
    ablation: str | None = None  # your function that changes the built model: see docs/own-ideas.md
    ablation_args: dict[str, Any] = field(default_factory=dict)  # its keyword arguments

    @property
    def full_name(self) -> str:
        return f"{self.name}+{self.ablation}" if self.ablation else self.name

    def given_switches(self) -> dict[str, Any]:
        return {name: value for name in SWITCHES if (value := getattr(self, name)) is not None}


@dataclass
class FlattenConfig:
    name: str = MISSING


@dataclass
class DatasetConfig:
    name: str = MISSING
    root: str | None = runtime(None)  # for folder and seg_folder, the root does identify the data
    image_size: Any = 224  # a side, or [height, width]
    eval_crop: float = 1.0  # the share of the shorter side that evaluation keeps
    mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])
    own_normalization: bool = False  # with `init`: use this mean and std, not those of the weights
    pixel_range: list[float] | None = None  # the values of black and white in 16-bit, 32-bit and float images
    holdout: float = 0.0  # validates on this share of the training set, and leaves the real one unseen
    # How your own images are held out: by content, or by name (up to format 3). A change shows in the data summary.
    split: str | None = runtime(None)  # null: as in the stored run or `continue_from`, or else by content


@dataclass
class ClassificationData(DatasetConfig):
    upright: bool = True  # turns images as their EXIF orientation says; DeiT and timm do not
    subset: str | None = runtime(None)  # a file with the classes to keep, one a line
    subset_classes: list[str] = field(default_factory=list)  # the same as a list; `subset` fills it
    skip: str | None = runtime(None)  # a file with the paths of unreadable images, one a line


@dataclass
class AugmentConfig:
    crop_area: list[float] | None = None  # a random resized crop keeps this range of the area
    padding: int = 0  # pads with black, then crops at random
    flip: bool = False
    rand_augment: str | None = None  # in timm's notation
    erasing: float = 0.0  # probability
    mixup: float = 0.0  # alpha
    cutmix: float = 0.0  # alpha
    smoothing: float = 0.0
    repeats: int = 1  # views of each image in a batch


@dataclass
class GroupConfig:
    """Settings for the parameters that `match` or `max_dims` selects. Groups may overlap."""

    match: list[str] = field(default_factory=list)  # shell patterns over parameter names
    max_dims: int | None = None  # also selects every parameter with at most this many dimensions
    lr_scale: float = 1.0  # the scales of overlapping groups multiply
    weight_decay: float | None = None  # of overlapping groups, the last one wins


@dataclass
class OptimizerConfig:
    name: str = MISSING
    lr: float = 1e-3
    warmup_lr: float = 0.0  # where the warm-up starts
    min_lr: float = 0.0  # where the decay ends
    decay: str = "cosine"  # or linear
    weight_decay: float = 0.0
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])  # of AdamW, also as Muon's fallback
    momentum: float = 0.9  # of SGD and Muon
    clip_norm: float | None = None
    layer_decay: float = 1.0  # each layer's learning rate is this fraction of the next layer's
    groups: dict[str, GroupConfig] = field(default_factory=dict)


@dataclass
class TrainConfig:
    epochs: int | None = None
    max_steps: int | None = None  # the run, and its schedule, end at whichever limit comes first
    warmup_epochs: float = 0.0
    warmup_steps: int = 0  # added to warmup_epochs
    keep_warmup_slope: bool = False  # when a short run cuts the warm-up, the peak lr is cut in proportion
    batch_size: int = MISSING  # global: over all processes and accumulated micro-batches
    # Patterns over parameter names; backbone: all but the head.
    freeze: list[str] = field(default_factory=list)
    fit_head: bool = False  # with `init`: a new head starts as a linear probe on the frozen weights
    ema: float | None = None  # the decay of an average of the weights, which is scored and kept as ema.pt
    keep_best: bool = runtime(False)  # also keeps the weights with the best validation score, as best.pt
    micro_batch_size: int = runtime(256)  # the most images that one process takes in one micro-batch
    devices: int | None = runtime(None)  # processes on each node; null: one for each GPU, or one on the CPU
    # Data loader workers per rank; null: the rank's share of the cores, or none when training on a CPU.
    workers: int | None = runtime(None)
    # bf16, fp16 or fp32. auto: what a resumed run had, or else the fastest that the device has instructions for.
    precision: str = "auto"
    compile: bool | None = runtime(None)  # null: tried on CUDA, in a long run of one of our own models
    activation_checkpointing: bool = runtime(False)  # recomputes each block's activations, to save memory
    checkpoint_every: int = runtime(1000)  # steps; there is also a checkpoint before each evaluation
    # How many earlier checkpoints are kept, besides the initial one, to continue from if the run diverges.
    keep_checkpoints: int = runtime(4)
    eval_every: int | None = runtime(None)  # steps; null: after each epoch
    log_every: int = runtime(50)  # steps

    def total_steps(self, steps_per_epoch: int) -> int:
        return min(limit for limit in (self.max_steps, (self.epochs or 0) * steps_per_epoch) if limit)

    def most_checkpoints(self, total: int) -> int:
        """The most checkpoints on disk at once: the new, last and previous ones, the kept ones and the initial one."""
        return 3 + len(self.kept_steps(total)) + bool(self.keep_checkpoints)

    def kept_steps(self, total: int) -> list[int]:
        """The steps whose checkpoints stay until the run has finished well. A short run has fewer, or none."""
        count = min(self.keep_checkpoints, (total - 1) // self.checkpoint_every)
        return [total * part // (count + 1) for part in range(1, count + 1)]


@dataclass
class WandbConfig:
    mode: str = "disabled"  # online or offline
    project: str = "localformer"
    entity: str | None = None
    group: str | None = None  # null: the experiment's name, so that its seeds are grouped


@dataclass
class SlurmConfig:
    """One job's request. `site.yaml` sets these once; see docs/cluster.md."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    time: str = "24:00:00"  # as sbatch takes it; a longer run is requeued
    nodes: int = 1
    gpus: int = 4  # on each node
    cpus: int = 32  # on each node. Most clusters count hardware threads, of which a core has two
    memory_gb: int | None = None  # on each node
    throttle: int = 16  # the most jobs of one array that run at once
    setup: list[str] = field(default_factory=list)  # shell lines that run first, such as `module load cuda`
    sbatch: dict[str, Any] = field(default_factory=dict)  # any other options of sbatch


@dataclass
class _Job:
    """What every job with a folder of its own has."""

    task: str = MISSING
    data_dir: str = runtime("data")  # where all datasets live
    runs_dir: str = runtime("runs")  # where all runs live
    run_dir: str | None = runtime(None)  # null: a folder in runs_dir, named after the settings
    # Accepts a run_dir that holds other files, and overwrites those with the same names.
    overwrite: bool = runtime(False)
    # Redoes the run if the code has changed since, and keeps the earlier run beside the new one.
    again: bool = runtime(False)
    imports: list[str] = runtime(list)  # your own modules, which register models and curves
    score_training_images: bool = False  # also scores images that were trained on, and says so
    command: str = runtime("")  # filled in by the command line, for the job's command.txt
    launcher: str = runtime("local")
    slurm: SlurmConfig = runtime(SlurmConfig)


@dataclass
class RunConfig(_Job):
    """What every task's training has."""

    experiment: str | None = runtime(None)
    paper: dict[str, Any] = runtime(dict)  # what the paper reports for the experiment
    seed: int = 0
    init: str | None = None  # weights to start from: a run, hf:REPO or timm:NAME
    continue_from: str | None = None  # a run or checkpoint whose weights, optimizer and step are resumed
    model: ModelConfig = field(default_factory=ModelConfig)
    flatten: FlattenConfig = field(default_factory=FlattenConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    wandb: WandbConfig = runtime(WandbConfig)


@dataclass
class ClassificationConfig(RunConfig):
    dataset: ClassificationData = field(default_factory=ClassificationData)
    augment: AugmentConfig = field(default_factory=AugmentConfig)


@dataclass
class SegmentationData(DatasetConfig):
    """Here `image_size` is the side of a training crop and of a sliding window, and `eval_crop` is unused."""

    num_classes: int | None = None  # null: as many as `mask_colors`
    ignore_index: int = 255  # the mask value of pixels that the loss and the scores ignore
    reduce_zero_label: bool = False  # 0 is ignored too, and the classes count from 1, as in ADE20K
    mask_values: list[int] = field(default_factory=list)  # each class's value in a mask, such as [0,255]
    mask_colors: list[str] = field(default_factory=list)  # or each class's colour, as #RRGGBB or transparent
    ignore_colors: list[str] = field(default_factory=list)  # the colours of ignored pixels
    mask_orientation: str | None = runtime(None)  # upright or stored: how masks relate to EXIF rotation
    classes: list[str] = runtime(list)  # their names; empty: their values or colours
    scale: list[int] = field(default_factory=lambda: [2048, 512])  # images are resized to just fit these


@dataclass
class SegmentationAugment:
    ratio: list[float] = field(default_factory=lambda: [1.0, 1.0])  # a random factor on dataset.scale
    max_class_share: float = 1.0  # a crop that one class fills beyond this is drawn again
    flip: bool = False
    photometric: bool = False  # brightness, contrast, saturation and hue


@dataclass
class HeadConfig:
    channels: int = 512
    auxiliary_channels: int = 256
    auxiliary_weight: float = 0.4
    blocks: list[int] = field(default_factory=list)  # the four to tap; empty: the last of each quarter


@dataclass
class TestConfig:
    mode: str | None = None  # whole or slide; null: whole, or in a prediction the run's own
    stride: int | None = None  # between sliding windows; null: two thirds of a window


@dataclass
class SegmentationTrain(TrainConfig):
    """Batch norm takes its statistics from one micro-batch, so here these two affect the result."""

    micro_batch_size: int = 256
    devices: int | None = None


@dataclass
class SegmentationConfig(RunConfig):
    train: SegmentationTrain = field(default_factory=SegmentationTrain)
    dataset: SegmentationData = field(default_factory=SegmentationData)
    augment: SegmentationAugment = field(default_factory=SegmentationAugment)
    head: HeadConfig = field(default_factory=HeadConfig)
    test: TestConfig = scoring(TestConfig)


@dataclass
class ValidationData:
    name: str | None = None  # null: the class folders in `root`; without a root, the checkpoint's own data
    root: str | None = runtime(None)
    subset: str | None = runtime(None)  # these four as in training
    subset_classes: list[str] = field(default_factory=list)
    skip: str | None = runtime(None)
    pixel_range: list[float] | None = None


@dataclass
class EvaluationConfig(_Job):
    checkpoint: str = MISSING  # a run, hf:REPO or timm:NAME
    sizes: list[int] = cells(list)  # image sides, in pixels; empty: the model's own size
    resize: list[str] = cells(lambda: ["grid", "sequence"])
    curves: list[str] = cells(list)  # set by flatten=; empty: the checkpoint's own
    other_order: bool = False  # the model may be scored along an order that it was not trained on
    dataset: ValidationData = field(default_factory=ValidationData)
    model: WindowConfig = field(default_factory=WindowConfig)
    test: TestConfig = field(default_factory=TestConfig)  # for segmentation; null: as in the run
    batch_size: int = runtime(32)  # of each process
    devices: int | None = runtime(None)  # these three as in `TrainConfig`
    workers: int | None = runtime(None)
    precision: str = "auto"


@dataclass
class PredictConfig:
    checkpoint: str = MISSING
    images: str = MISSING  # a file, or a folder that is searched to any depth
    out: str | None = None  # a CSV file, or for segmentation a folder
    imports: list[str] = field(default_factory=list)  # your own modules, which register models and curves
    pixel_range: list[float] | None = None  # as dataset.pixel_range; null: that of the checkpoint
    flatten: str | None = None  # another curve, for a plain ViT
    model: WindowConfig = field(default_factory=WindowConfig)
    top_k: int = 1  # these four for classification: how many labels to write for each image
    features: str | None = None  # a .npy file for the features that enter the head, one row an image
    image_size: Any = None  # a side, or [height, width]; null: that of the checkpoint
    batch_size: int = 64
    masks: str | None = None  # for segmentation: the true masks, to score against
    score_training_images: bool = False  # with `masks`: also scores images that were trained on
    test: TestConfig = field(default_factory=TestConfig)  # for segmentation
    overwrite: bool = False  # also overwrites files that this command did not write


@dataclass
class FeaturesConfig:
    checkpoint: str = MISSING
    images: str = MISSING  # a file, or a folder that is searched to any depth
    out: str = MISSING  # a folder
    method: str = "tiles"  # tiles, windows or full
    scale: float | None = None  # by which each image is resized; null: 1
    longest_side: int | None = None  # in pixels, in place of `scale`
    tile: int | None = None  # the longest side of a tile in pixels; null: that of the model's position table
    model: WindowConfig = field(default_factory=WindowConfig)  # for windows; null: as trained, or else 256
    previews: bool = False  # also draws each image's first three principal components
    pixel_range: list[float] | None = None  # as dataset.pixel_range; null: that of the checkpoint
    imports: list[str] = field(default_factory=list)
    overwrite: bool = False  # as in a prediction


@dataclass
class ExportConfig:
    checkpoint: str = MISSING
    out: str = MISSING  # a folder for hub, a file for onnx
    format: str = MISSING  # hub or onnx
    image_size: Any = None  # for segmentation: the one size of your images; null: any size
    imports: list[str] = field(default_factory=list)
    overwrite: bool = False  # as in a prediction


JobConfig = RunConfig | EvaluationConfig  # a training or an evaluation
SCHEMAS: dict[str, type[JobConfig]] = {
    "classification": ClassificationConfig,
    "segmentation": SegmentationConfig,
    "extrapolation": EvaluationConfig,
}


def from_settings(settings: Mapping[str, Any]) -> JobConfig:
    return _build(SCHEMAS[settings["task"]], settings)


def _build(kind: Any, value: Any) -> Any:
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{f.name: _build(f.type, value[f.name]) for f in fields(kind) if f.name in value})
    if isinstance(value, dict) and get_args(kind):
        return {key: _build(get_args(kind)[1], item) for key, item in value.items()}
    return value
