"""Decode every image in a folder, at any depth or in ImageNet's shards, and list each one that cannot be read."""

import argparse
import os
from functools import partial
from pathlib import Path

import numpy as np

from localformer.data.datasets import INDEX_FOLDER
from localformer.data.decoding import ImageReader
from localformer.data.imagenet import has_shards, read_shards
from localformer.data.images import FileImages, images_at, unreadable
from localformer.errors import reporting_errors
from localformer.files import Output, check_writable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, help="a file for their paths, which dataset.skip takes")
    parser.add_argument("--pixel-range", type=float, nargs=2, help="as dataset.pixel_range")
    parser.add_argument("--overwrite", action="store_true", help="also write over a file that is not its own")
    given = parser.parse_args()
    with reporting_errors():
        if given.out:
            check_writable(given.out)
            record = given.out.with_name(f".{given.out.name}.check_folder")
            (output := Output(record, "check_folder.py", given.overwrite, "--overwrite")).check([given.out])
        if has_shards(given.folder):
            sets = [
                read_shards(given.folder, split, Path("runs", INDEX_FOLDER))[0]
                for split in ("train", "validation")
            ]
        else:
            names = np.array([os.fsencode(path) for path in images_at(given.folder)])
            sets = [FileImages(Path(), names, labels=np.zeros(len(names), np.int64))]
        faults = []
        for images in sets:
            for index, error in unreadable(
                partial(images.image, reader=ImageReader(given.pixel_range)), len(images)
            ):
                print(error, flush=True)
                faults.append(images.path(index).relative_to(given.folder))
        if given.out:
            output.write_text(given.out, "".join(f"{path}\n" for path in faults))
    print(f"{len(faults):,} of {sum(map(len, sets)):,} images cannot be read.")
    raise SystemExit(1 if faults else 0)


if __name__ == "__main__":
    main()
