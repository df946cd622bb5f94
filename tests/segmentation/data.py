"""A small segmentation set, as files."""

import numpy as np
from PIL import Image

from tests.support import COLOURS, command

SETTINGS = (
    *("model=localformer_nano", "dataset=seg_folder", "dataset.num_classes=3", "train.warmup_steps=2"),
    *("dataset.image_size=16", "dataset.scale=[64,16]", "head.channels=16", "augment.photometric=false"),
)


def train_seg(*arguments):
    command("train_seg", *arguments)


def pair_folder(root):
    """Blocks of red, green and blue, labelled by their colour. The top row is unlabelled."""
    rng = np.random.default_rng(0)
    for split, count in {"training": 8, "validation": 3}.items():
        for kind in ("images", "annotations"):
            (root / kind / split).mkdir(parents=True)
        for number in range(count):
            labels = rng.integers(3, size=(2, 3), dtype=np.uint8).repeat(11, 0).repeat(12 + number, 1)
            Image.fromarray(np.uint8(list(COLOURS.values()))[labels]).save(
                root / f"images/{split}/{number}.jpg"
            )
            labels[0] = 255
            Image.fromarray(labels).save(root / f"annotations/{split}/{number}.png")
    return root
