"""What the scripts in `analysis/` share: their options, and how they end."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from localformer.errors import UserError, reporting_errors
from localformer.files import claim_report
from localformer.user_modules import import_modules


def options(
    description: str | None, name: str, checkpoints: bool = False, images: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    if checkpoints:
        parser.add_argument("checkpoints", nargs="+", help="each a run, hf:REPO or timm:NAME")
    parser.add_argument("--imports", nargs="+", default=[], help="your modules, with models and curves")
    if images:
        parser.add_argument("--images", type=Path, required=True, help="an image, or a folder of them")
        parser.add_argument("--batches", type=int, default=10, help="how many to draw")
        parser.add_argument("--batch-size", type=int, default=32, help="images in each")
        parser.add_argument("--seed", type=int, default=0, help="of that draw")
    parser.add_argument("--out", type=Path, default=Path("results/figures"), help="the folder to write to")
    parser.add_argument("--name", default=name, help="of the files, without an ending")
    parser.add_argument("--overwrite", action="store_true", help="also write over files that are not its own")
    return parser


@contextmanager
def drawing(given: argparse.Namespace) -> Iterator[Path]:
    """Yield the files' path without an ending, and list them afterwards."""
    with reporting_errors():
        if not given.name or set(given.name) & {".", "/"}:
            raise UserError(
                f"--name takes a name with no ending and no folder, not `{given.name}`. --out is the folder."
            )
        import_modules(given.imports)
        with claim_report(stem := given.out.expanduser() / given.name, "figure", given.overwrite):
            yield stem
        print("Wrote", *sorted(path for path in stem.parent.iterdir() if path.stem == stem.name))
