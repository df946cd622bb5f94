"""Unpack the official ImageNet archives into the layout that dataset=imagenet reads."""

import argparse
from pathlib import Path

from localformer.data.image_files import subfolders
from localformer.data.imagenet import ARCHIVES, prepare_imagenet
from localformer.errors import reporting_errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path, help=f"the folder with {', '.join(ARCHIVES.values())}")
    parser.add_argument("root", type=Path, help="where train/ and val/ go, such as data/imagenet")
    arguments = parser.parse_args()
    with reporting_errors():
        prepare_imagenet(arguments.archives, arguments.root)
    for split in (arguments.root / "train", arguments.root / "val"):
        print(f"{split}: {len(subfolders(split))} classes" if split.exists() else f"{split}: no archive")


if __name__ == "__main__":
    main()
