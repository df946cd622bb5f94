"""Unpack ADEChallengeData2016.zip, from sceneparsing.csail.mit.edu, into the layout that train_seg.py reads."""

import argparse
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from localformer.errors import UserError, reporting_errors
from localformer.files import replacing

FOLDERS = [(kind, split) for kind in ("images", "annotations") for split in ("training", "validation")]


def prepare(archive: Path, root: Path) -> dict[str, int]:
    """Returns the number of files in each folder. Whole files are kept, so an interrupted call can be repeated."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = {
                parts[-3:]: member
                for member in opened.infolist()
                if (parts := PurePosixPath(member.filename).parts)[-3:-1] in FOLDERS
                and parts[-1].startswith("ADE_")
            }
            counts = {"/".join(folder): sum(parts[:2] == folder for parts in members) for folder in FOLDERS}
            if empty := [name for name, count in counts.items() if not count]:
                raise UserError(
                    f"{archive} has no {empty[0]}. Give ADEChallengeData2016.zip, not the full ADE20K."
                )
            for parts, member in tqdm(members.items(), unit="file", disable=None):
                if not (target := root.joinpath(*parts)).exists():
                    with replacing(target) as partial:
                        partial.write_bytes(opened.read(member))
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {archive}: {error}. Download ADEChallengeData2016.zip again."
        ) from error
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("root", type=Path, help="the folder to make, such as data/ade20k")
    given = parser.parse_args()
    with reporting_errors():
        for folder, count in prepare(given.archive, given.root).items():
            print(f"{given.root / folder}: {count:,} files")
    print("The whole set has 20,210 training and 2,000 validation images.")


if __name__ == "__main__":
    main()
