"""Drawing a curve through its grid."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patheffects import withStroke

PATH_COLOURS = "viridis"  # dark at the start, light at the end


def draw_path(axes: Axes, visit: Any, over_image: bool = False, **line: Any) -> None:
    """`visit` is the visiting order, reshaped to the grid's [H, W]. Cell centres lie on whole numbers."""
    height, width = visit.shape
    row, column = np.divmod(np.asarray(visit).ravel(), width)
    points = np.stack([column, row], axis=1)
    thickness = line.pop("linewidth", min(2.0, 28 / max(height, width)))
    if over_image:
        halo = [withStroke(linewidth=thickness + 1.2, foreground="black", alpha=0.55)]
        axes.plot(column, row, **{"color": "white", "linewidth": thickness, "path_effects": halo, **line})
    else:
        steps = LineCollection(
            list(np.stack([points[:-1], points[1:]], axis=1)), linewidths=thickness, **line
        )
        steps.set(
            array=np.arange(len(points) - 1), cmap=PATH_COLOURS, capstyle="round", clim=(0, 1.1 * len(points))
        )
        axes.add_collection(steps)
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), aspect="equal", xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="0.8")
