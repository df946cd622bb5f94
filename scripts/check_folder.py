"""Decode every image in a folder, at any depth, and list each one that cannot be read."""

import argparse
from pathlib import Path

from localformer.data.image_files import images_at, unreadable
from localformer.errors import reporting_errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    with reporting_errors():
        paths, faults = images_at(parser.parse_args().folder), 0
        for fault in unreadable(paths):
            print(fault, flush=True)
            faults += 1
    print(f"{faults:,} of {len(paths):,} images cannot be read.")
    raise SystemExit(1 if faults else 0)


if __name__ == "__main__":
    main()
