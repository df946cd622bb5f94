"""Draw curves over an image, each beside the strip of patches that it makes."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from PIL import ImageOps

from drawing.command import drawing, options
from drawing.curves import draw_path
from localformer import order
from localformer.curves.names import split_name
from localformer.curves.orders import CURVES
from localformer.data.decoding import read_image
from localformer.errors import require
from localformer.plotting import figure

PATCH = 48  # pixels, as drawn


def draw_strip(axes: Axes, patches: np.ndarray, line: int) -> None:
    """[N, p, p, 3], wrapped like text after every `line` patches."""
    for number, start in enumerate(range(0, len(patches), line)):
        strip, top = np.concatenate(patches[start : start + line], axis=1), 1.3 * number
        axes.imshow(strip, extent=(0, strip.shape[1] / PATCH, top + 1, top), interpolation="antialiased")
        axes.text(-0.15, top + 0.5, str(start + 1), ha="right", va="center", color="0.4", fontsize=7)
    axes.set(xlim=(-0.8, line), ylim=(top + 1, 0))
    axes.axis("off")


def spelt(curve: str) -> str:
    """Capitals are forgiven, unless they are part of a user's own name."""
    return curve if split_name(curve).base in CURVES else curve.lower()


def main() -> None:
    parser = options(__doc__, "curve")
    parser.add_argument("image", type=Path)
    parser.add_argument("--flatten", nargs="+", default=["zigzag", "hilbert"], help="the curves")
    parser.add_argument(
        "--grid", type=int, nargs="+", default=[8], help="patches on a side, or rows and columns"
    )
    given = parser.parse_args()
    with drawing(given) as stem:
        require(
            len(given.grid) <= 2 and all(1 <= n <= 64 for n in given.grid),
            "--grid takes one or two numbers from 1 to 64.",
        )
        require(
            given.image.expanduser().resolve() != stem.with_suffix(".png").resolve(),
            "That would overwrite the image. Give another --name.",
        )
        rows, columns = given.grid[0], given.grid[-1]
        orders = {curve: order(spelt(curve), rows, columns) for curve in given.flatten}
        pixels = np.asarray(
            ImageOps.fit(read_image(given.image.expanduser()), (columns * PATCH, rows * PATCH))
        )
        patches = pixels.reshape(rows, PATCH, columns, PATCH, 3).swapaxes(1, 2).reshape(-1, PATCH, PATCH, 3)
        with figure(stem, size=(8, 2.05 * len(orders))) as page:
            panels = page.subplots(len(orders), 2, width_ratios=[1, 3.3], squeeze=False)
            for (left, right), (curve, indices) in zip(panels, orders.items(), strict=True):
                left.imshow(
                    pixels, extent=(-0.5, columns - 0.5, rows - 0.5, -0.5), interpolation="antialiased"
                )
                draw_path(
                    left,
                    indices.view(rows, columns),
                    over_image=True,
                    linewidth=min(1.3, 12 / max(rows, columns)),
                )
                left.plot(indices[0] % columns, indices[0] // columns, "o", color="white", mec="black", ms=5)
                left.set_title(f"{curve} order")
                draw_strip(right, patches[indices.numpy()], round(2 * len(patches) ** 0.5))
                right.set_title("the sequence of patches that a model reads")


if __name__ == "__main__":
    main()
