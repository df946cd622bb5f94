"""The one style of every figure."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from localformer.files import replacing

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 9,
    "figure.titlesize": 9,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "image.cmap": "magma",
    "image.interpolation": "nearest",
    "text.parse_math": False,  # users' names may hold dollar signs
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
    "savefig.dpi": 200,
}


def curve_colour(curve: str) -> str:
    """Each curve has one colour in every figure."""
    known = ("zigzag", "hilbert", "morton", "snake", "random")
    return PALETTE[known.index(curve) if curve in known else len(known)]


def wrapped(label: str, width: int, lines: int = 3) -> str:
    return textwrap.fill(label, width, max_lines=lines, placeholder="...")


@contextmanager
def figure(path: Path, size: tuple[float, float], square_panels: bool = False) -> Iterator[Figure]:
    """Yield a page of `size` inches, then save it: as `path`, or as PDF and PNG if that has no suffix.

    Set `square_panels` if fixed-aspect panels are beside other panels. Otherwise their titles are cut off.
    """
    with rc_context(STYLE):
        page = Figure(figsize=size, layout="compressed" if square_panels else "constrained")
        yield page
        for target in [path] if path.suffix else [path.with_suffix(".pdf"), path.with_suffix(".png")]:
            with replacing(target) as partial:
                page.savefig(partial, metadata={"CreationDate": None} if target.suffix == ".pdf" else None)
