"""Figure 7: image, truth, and each checkpoint's prediction, side by side."""

from pathlib import Path

import numpy as np
from matplotlib.patches import Patch
from PIL import Image

from drawing.command import drawing, options
from drawing.subjects import open_subjects
from localformer.data.images import images_at
from localformer.data.masks import IGNORED, PALETTE, Labelling
from localformer.data.pairs import FilePairs
from localformer.errors import require
from localformer.plotting import figure, wrapped

LEGEND = 23  # the most classes that are named, the largest first


def main() -> None:
    parser = options(__doc__, "figure7", checkpoints=True)
    parser.add_argument("--images", type=Path, required=True, help="an image, or a folder of them")
    parser.add_argument(
        "--masks", type=Path, help="their true masks; by default in annotations/ beside images/"
    )
    parser.add_argument(
        "--count", type=int, default=3, help="how many images, evenly spaced through the folder"
    )
    given = parser.parse_args()
    with drawing(given) as stem:
        require(1 <= given.count <= 20, "--count takes a number from 1 to 20.")
        paths = images_at(images := given.images.expanduser().absolute())
        paths = [paths[i] for i in np.linspace(0, len(paths) - 1, min(given.count, len(paths))).astype(int)]
        root = images if images.is_dir() else images.parent
        masks = given.masks.expanduser() if given.masks else root.parent.parent / "annotations" / root.name
        require(masks.exists(), f"There are no true masks in {masks}. Give --masks FOLDER.")
        subjects = open_subjects(given.checkpoints, "segmentation")
        first = subjects[0].saved
        require(
            len({tuple(Labelling(**each.saved.segmenter["labelling"]).names) for each in subjects}) == 1,
            "These checkpoints have different classes. Give runs on one dataset.",
        )
        pairs = FilePairs.of(
            paths, root, masks, Labelling(**first.segmenter["labelling"]), first.preprocessing.reader
        )
        titles = ["image", "truth", *(wrapped(each.label, 28) for each in subjects)]
        shown = np.zeros(256, np.int64)
        with figure(stem, size=(1.8 * len(titles), 0.7 + 1.4 * len(paths))) as page:
            for number, line in enumerate(page.subplots(len(paths), len(titles), squeeze=False)):
                pixels, truth = pairs.pair(number)
                labels = [truth, *(each.model.segment(Image.fromarray(pixels)) for each in subjects)]
                shown += np.bincount(np.ravel(labels), minlength=256)
                for axes, title, image in zip(
                    line, titles, [pixels, *PALETTE[np.array(labels)]], strict=True
                ):
                    axes.imshow(image, interpolation="antialiased")
                    axes.set_title("" if number else title, fontsize=8)
                    axes.axis("off")
            names = dict(enumerate(first.classes)) | {IGNORED: "unlabelled"}
            present = sorted(label for label in np.argsort(-shown)[:LEGEND].tolist() if shown[label])
            keys = [Patch(color=PALETTE[label] / 255, label=names[label]) for label in present]
            page.legend(handles=keys, loc="outside lower center", ncols=6)


if __name__ == "__main__":
    main()
