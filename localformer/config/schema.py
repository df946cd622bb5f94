"""Every setting, with its type and meaning. The values that recipes give them are in `conf/`.

A run is identified by the settings that differ from the defaults in this file (see `identity.py`). So a
default here never changes, and a new setting gets the default that keeps the old behaviour.
"""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING


@dataclass
class ModelConfig:
    name: str = MISSING
    aggregator: bool | None = None  # null: on for localformer_*, off for vit_*
    pointwise: bool = False  # adds a pointwise convolution to the aggregator
    pooling: str | None = None  # avg or token; null: that of `init`, else the model's own
    patch_size: int | None = None  # null: in the name; a nano follows `init`, else the image size
    tokens: str = "patches"  # or runs: runs of pixels along the curve
    resize: str = "grid"  # or sequence: how a position table is brought to another size
    drop_path: float = 0.0
    extra: dict[str, Any] = field(default_factory=dict)  # further arguments of timm.create_model


@dataclass
class FlattenConfig:
    name: str = MISSING


@dataclass
class DatasetConfig:
    name: str = MISSING
    root: str | None = None
    image_size: int = 224
    eval_crop: float = 1.0  # the share of the shorter side that evaluation keeps
    mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])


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
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])  # AdamW
    momentum: float = 0.9  # SGD
    clip_norm: float | None = None
    groups: dict[str, GroupConfig] = field(default_factory=dict)


@dataclass
class TrainConfig:
    epochs: int | None = None
    max_steps: int | None = None  # the run, and its schedule, end at whichever limit comes first
    warmup_epochs: float = 0.0
    warmup_steps: int = 0  # added to warmup_epochs
    batch_size: int = MISSING  # global: over all processes and accumulated passes
    micro_batch_size: int = 256  # the most images that one process takes in one pass
    devices: int | None = None  # processes on each node; null: one for each visible GPU, or one on the CPU
    workers: int | None = None  # loader processes for each rank; null: its share of the cores, none on a CPU
    precision: str = "auto"  # bf16, fp16 or fp32; auto: bf16 on GPUs that have it, else fp16; fp32 on a CPU
    compile: bool = False
    activation_checkpointing: bool = False  # recomputes each block's activations, to save memory
    checkpoint_every: int = 1000  # steps; there is also a checkpoint before each evaluation
    eval_every: int | None = None  # steps; null: after each epoch
    log_every: int = 50  # steps


@dataclass
class WandbConfig:
    mode: str = "disabled"  # online or offline
    project: str = "localformer"
    entity: str | None = None
    group: str | None = None  # null: the experiment, so that its seeds stand together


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
    cpus: int = 32  # on each node
    memory_gb: int | None = None  # on each node
    throttle: int = 16  # the most jobs of one array that run at once
    setup: list[str] = field(default_factory=list)  # shell lines that run first, such as `module load cuda`
    sbatch: dict[str, Any] = field(default_factory=dict)  # any other options of sbatch


@dataclass
class JobConfig:
    """What every job with a folder of its own has."""

    task: str = MISSING
    data_dir: str = "data"  # where all datasets live
    runs_dir: str = "runs"  # where all runs live
    run_dir: str | None = None  # null: a folder in runs_dir, named after the settings
    launcher: str = "local"
    slurm: SlurmConfig = field(default_factory=SlurmConfig)


@dataclass
class RunConfig(JobConfig):
    """What every task's training has."""

    experiment: str | None = None
    paper: dict[str, Any] = field(default_factory=dict)  # what the paper reports for the experiment
    seed: int = 0
    init: str | None = None  # weights to start from: a run, hf:REPO or timm:NAME
    model: ModelConfig = field(default_factory=ModelConfig)
    flatten: FlattenConfig = field(default_factory=FlattenConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)


@dataclass
class ClassificationConfig(RunConfig):
    augment: AugmentConfig = field(default_factory=AugmentConfig)


@dataclass
class SegmentationData(DatasetConfig):
    """Here `image_size` is the side of a training crop and of a sliding window, and `eval_crop` is unused."""

    num_classes: int | None = None
    ignore_index: int = 255  # the mask value of pixels that count nowhere
    reduce_zero_label: bool = False  # 0 is ignored too, and the classes count from 1, as in ADE20K
    classes: list[str] = field(default_factory=list)  # their names; empty: their values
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
class SegmentationConfig(RunConfig):
    dataset: SegmentationData = field(default_factory=SegmentationData)
    augment: SegmentationAugment = field(default_factory=SegmentationAugment)
    head: HeadConfig = field(default_factory=HeadConfig)
    test: TestConfig = field(default_factory=TestConfig)


@dataclass
class ValidationData:
    name: str | None = None  # null: the class folders in `root`; without a root, the checkpoint's own data
    root: str | None = None


@dataclass
class ExtrapolationConfig(JobConfig):
    checkpoint: str = MISSING  # a run, hf:REPO or timm:NAME
    sizes: list[int] = MISSING  # image sides, in pixels
    resize: list[str] = field(default_factory=lambda: ["grid", "sequence"])
    curves: list[str] = field(default_factory=list)  # set by flatten=; empty: the checkpoint's own
    dataset: ValidationData = field(default_factory=ValidationData)
    batch_size: int = 32  # of each process
    devices: int | None = None  # these three as in `TrainConfig`
    workers: int | None = None
    precision: str = "auto"


@dataclass
class PredictConfig:
    checkpoint: str = MISSING
    images: str = MISSING  # a file, or a folder that is searched to any depth
    out: str = MISSING  # a CSV file, or for segmentation a folder
    batch_size: int = 64  # for classification
    masks: str | None = None  # for segmentation: the true masks, to score against
    test: TestConfig = field(default_factory=TestConfig)  # for segmentation


SCHEMAS: dict[str, type[JobConfig]] = {
    "classification": ClassificationConfig,
    "segmentation": SegmentationConfig,
    "extrapolation": ExtrapolationConfig,
}
