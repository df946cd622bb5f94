"""What `make orders` compares: the data, the mixers of tokens, and the orders of each mixer."""

from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

from localformer.config.checks import serves
from localformer.config.families import PRESETS
from localformer.config.identity import OWN_DATA
from localformer.config.sizes import image_shape, size_label
from localformer.curves.names import in_turn
from localformer.user_modules import import_modules
from paper.ablations import Ablation
from paper.arms import ADAMW, DATA, SETTINGS
from paper.layout import Training
from paper.plan import Planner
from paper.study_steps import lr_text

ORDERS = ("zigzag", "hilbert", "shuffle")  # the first is the baseline
CROSSED = ("zigzag+column", "hilbert+hilbert_transposed")
USUAL = ("scan", "no_scan", "convolution", "windows")
CAUSES = ("plain_scan", "kernel1", "epochs12")  # why the order matters to a scan. Our records have these too


class Data(NamedTuple):
    """A dataset, with the settings of the benchmark that depend on it."""

    name: str
    models: str  # their size
    settings: tuple[str, ...]
    size: str  # of the training images
    larger: tuple[int, ...]  # 1.5 and 2 times that
    window: int  # a quarter of the tokens
    rates: tuple[str, ...]
    command: str = "train_cls"

    @property
    def score(self) -> str:
        return "miou" if self.command == "train_seg" else "top1"


IMAGENET = Data(DATA["paper"], "t16", (), "224", (336, 448), 49, ("5e-4", "1e-3", "2e-3"))
SCALES = {
    "paper": IMAGENET,
    "medium": IMAGENET._replace(name=DATA["medium"], settings=("dataset=imagenet100",)),
    "small": Data(DATA["small"], "nano", SETTINGS["small"], "32", (48, 64), 16, ("2e-3", "4e-3", "8e-3")),
    "smoke": Data(DATA["smoke"], "nano", SETTINGS["smoke"], "8", (12, 16), 4, ("2e-3", "8e-3")),
}


def other_data(dataset: str, scale: str, plan: Planner) -> Data:
    """The scale's models on another dataset, with that dataset's recipe and the user's overrides."""
    models, command = (
        SCALES[scale].models,
        "train_cls" if serves("train_cls", "dataset", dataset) else "train_seg",
    )
    settings = (f"dataset={dataset}", ADAMW, *(["train.max_steps=4"] if scale == "smoke" else []))
    config = plan.job(Training((f"model=vit_{models}", *settings), 1, command=command), 0).config
    height, width = shape = image_shape(config.dataset.image_size)
    given = {"img_size": shape} | ({"patch_size": config.model.patch_size} if config.model.patch_size else {})
    patch = image_shape(PRESETS[config.model.name].complete(given)["patch_size"])
    return Data(
        Path(config.dataset.root).name if config.dataset.name in OWN_DATA else dataset,
        models,
        settings,
        str(height) if height == width else size_label(shape),
        (),
        max(prod(shape) // prod(patch) // 4, 1),
        tuple(lr_text(config.optimizer.lr * factor) for factor in (0.5, 1, 2)),
        command,
    )


class Mixer(NamedTuple):
    key: str  # as MIXERS names it
    label: str
    data: Data
    model: tuple[str, ...]
    switches: tuple[str, ...]
    orders: tuple[str, ...]
    against: tuple[str, ...] = ()  # the keys of the mixers that it is compared with
    lr_of: "Mixer | None" = None  # the mixer whose learning rate it takes, if it has no search of its own
    is_resized: bool = False
    reads_order: bool = True
    curve: str = "shuffle"  # its learning rate is chosen along this one

    @property
    def name(self) -> str:
        return self.label

    @property
    def screened(self) -> "Mixer":
        return self.lr_of or self

    def shown(self, order: str) -> str:
        return order if self.reads_order else "none"

    def along(self, curve: str) -> "Mixer":
        return self._replace(curve=curve)

    def ablated(self, ablation: Ablation) -> "Mixer":
        """It gets its learning rate in the same way as this mixer, and is compared with it."""
        return self._replace(
            key=f"{self.key} {ablation.label}",
            label=f"{self.label} ({ablation.label})",
            switches=(*self.switches, *ablation.overrides),
            against=(self.key,),
        )

    def training(self, scale: str, *more: str, seeds: int = 1, first_seed: int = 0) -> Training:
        words = (*self.model, *self.data.settings, *self.switches, f"flatten={self.curve}", *more)
        return Training(words, seeds, command=self.data.command, first_seed=first_seed)


def _takes_an_order(model: str, imports: Sequence[str]) -> bool:
    if model in PRESETS:
        return True
    from localformer.weights.architecture import Architecture  # it needs torch

    import_modules(imports)
    return Architecture(model, {"num_classes": 2}).abilities.curve is not None


def all_mixers(
    data: Data,
    orders: Sequence[str] = (),
    added: Sequence[str] = (),
    models: Sequence[str] = (),
    imports: Sequence[str] = (),
) -> Iterator[Mixer]:
    """`orders` replace each mixer's own orders. The curves `added` and the `models` are the user's."""

    def mixer(
        key: str, label: str, model: str, switches: Sequence[str], own: Sequence[str] = ORDERS
    ) -> Mixer:
        curves = dict.fromkeys([*(orders or own), *added])
        takes_several = model == "scan" or key == "windows"
        kept = tuple(curve for curve in curves if takes_several or len(in_turn(curve)) == 1)
        return Mixer(key, label, data, (f"model={model}_{data.models}",), tuple(switches), kept)

    plain, straight = "model.grid_conv=false", ("snake", "shuffled_rows")
    scan = mixer("scan", "Scan", "scan", [], (*ORDERS, CROSSED[0]))
    yield scan._replace(against=("plain_scan", "no_scan"), is_resized=True)
    control = mixer("no_scan", "No scan", "scan", ["model.scan=false"])
    yield control._replace(orders=("zigzag",), curve="zigzag", reads_order=False)
    base = mixer("plain_scan", "Plain scan", "scan", [plain], (*ORDERS, *straight, *CROSSED))
    yield (base := base._replace(is_resized=True))
    short = mixer("kernel1", "Plain scan with a kernel of 1", "scan", [plain, "model.kernel=1"])
    yield short._replace(against=("plain_scan",), lr_of=base)
    longer = [plain, "train.epochs=12", "augment.padding=4"]
    yield mixer("epochs12", "Plain scan for 12 epochs", "scan", longer, ORDERS[:2])._replace(lr_of=base)
    yield mixer("convolution", "Convolution", "localformer", [])._replace(is_resized=True)
    # Windows alone: on so few tokens, pooled keys would bring a window close to full attention.
    windows = [f"model.window={data.window}", "model.pool=0"]
    yield mixer("windows", "Windows", "vit", windows)._replace(is_resized=True)
    for name in dict.fromkeys(models):
        # The nanos' recipe comes with their config, and a user's model must have the same.
        config = "vit_nano" if data.models == "nano" else "timm"
        model = (f"model={name}",) if name in PRESETS else (f"model={config}", f"model.name={name}")
        own = mixer(f"model={name}", name, "", [])._replace(model=model)
        if not _takes_an_order(
            name, imports
        ):  # it may learn its own, so it is compared with the scan along each order
            own = own._replace(orders=("zigzag",), curve="zigzag", reads_order=False, against=("scan",))
        yield own
