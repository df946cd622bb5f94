"""How many images a planned run has. A published dataset need not be here yet, and the user's own are counted."""

from functools import cache
from pathlib import Path

from localformer.config.identity import OWN_DATA
from localformer.config.schema import DatasetConfig
from localformer.config.sizes import DATASET_SIZES, Counts
from localformer.data.folders import read_own_folder
from localformer.data.images import images_at
from localformer.data.pairs import LAYOUT, find_pair_folders
from localformer.errors import require

CAMVID = Counts(367, 101, 11)  # dataset=camvid is a seg_folder, so it has no name of its own
HELD_OUT = 0.2  # of a folder that has no validation split


def counts(dataset: DatasetConfig) -> Counts:
    train, val, classes = _whole(dataset.name, dataset.root)
    if kept := len(getattr(dataset, "subset_classes", ())):
        train, val, classes = train * kept // classes, val * kept // classes, kept
    if held_out := round(train * dataset.holdout):
        train, val = train - held_out, held_out
    return Counts(train, val, getattr(dataset, "num_classes", None) or classes)


def _whole(name: str, root: str | None) -> Counts:
    folder = Path(root or "")
    if name in (*OWN_DATA, "cifar10_folder") and folder.is_dir():
        return _listed(folder.absolute(), name == "seg_folder")
    if name in DATASET_SIZES:
        return DATASET_SIZES[name]
    require(
        folder.name == "camvid", f"A plan counts your images, and {folder} is not a folder. Set dataset.root."
    )
    return CAMVID


@cache
def _listed(root: Path, has_masks: bool) -> Counts:
    if has_masks:
        splits = find_pair_folders(root, LAYOUT)
        train, val = (sum(len(images_at(each.images)) for each in split) for split in splits)
        classes = 0
    else:
        training, validation, names = read_own_folder(root, "", ())
        train, val, classes = len(training), len(validation or ()), len(names)
    held_out = 0 if val else round(HELD_OUT * train)
    return Counts(train - held_out, val + held_out, classes)
