"""The built-in curves and the variants of one, with a table of how well each curve keeps locality."""

from matplotlib.axes import Axes

from drawing.command import drawing, options
from drawing.curves import draw_box_path, draw_path
from localformer.curves import order
from localformer.curves.names import BUILT_IN, SHUFFLED_ROWS, SYMMETRIES
from localformer.measures import degrid, dilation, drift, straightness
from localformer.plotting import figure, wrapped
from localformer.text import write_csv

SIDE, BOX = 8, (4, 4, 4)  # as drawn
IMAGE, LARGER, VIDEO = (14, 14), (24, 24), (8, 14, 14)  # as measured: ViT/16 at 224 and at 384 pixels
IN_A_BOX = ("zigzag", "hilbert", "morton", "snake", "random", SHUFFLED_ROWS, "local2")
COLUMNS = 6


def draw(axes: Axes, curve: str, side: int, title: str) -> None:
    indices = order(curve, side, side)
    draw_path(axes, indices.view(side, side), linewidth=0.7 if curve == "random" else 1.4)
    axes.plot(indices[0] % side, indices[0] // side, "o", color="black", ms=3.5)
    axes.set_title(wrapped(title, 20))


def locality(curve: str) -> list[str]:
    indices = order(curve, *IMAGE)
    return [
        curve,
        f"{degrid(indices, IMAGE).mean():.3f}",
        f"{dilation(indices, IMAGE):.1f}",
        f"{drift(indices, IMAGE, order(curve, *LARGER), LARGER):.3f}",
        f"{degrid(order(curve, *VIDEO), VIDEO).mean():.3f}" if curve in IN_A_BOX else "",
        f"{straightness(indices, IMAGE):.2f}",
    ]


def main() -> None:
    parser = options(__doc__, "gallery")
    parser.add_argument("--extra", nargs="+", default=[], help="curves to add after the built-in ones")
    given = parser.parse_args()
    with drawing(given) as stem:
        curves = list(dict.fromkeys([*BUILT_IN, SHUFFLED_ROWS, "local2", *given.extra]))
        table = [locality(curve) for curve in curves]
        rows = len(curves) // COLUMNS + 1  # with room for the box
        with figure(stem, size=(7.5, 1.65 * rows + 1.5)) as page:
            halves = page.add_gridspec(2, 1, height_ratios=[1.65 * rows, 1.5])
            top, bottom = page.add_subfigure(halves[0]), page.add_subfigure(halves[1])
            for number, curve in enumerate(curves, start=1):
                side = 9 if curve == "peano" else SIDE  # its natural sides are powers of three
                draw(top.add_subplot(rows, COLUMNS, number), curve, side, curve)
            box = top.add_subplot(rows, COLUMNS, len(curves) + 1, projection="3d")
            draw_box_path(box, order("hilbert", *BOX).view(BOX))
            box.set_title("hilbert in 3-D")
            suffixes = [*SYMMETRIES, "reversed"]
            for axes, suffix in zip(bottom.subplots(1, len(suffixes)), suffixes, strict=True):
                draw(axes, f"hilbert_{suffix}", 4, f"_{suffix}")
                axes.title.set_fontsize(8)
            bottom.suptitle("The variants of hilbert. Every curve has them")
            bottom.supxlabel("Each order starts at the dot, and runs from dark to light", fontsize=8)
        write_csv(
            stem.with_suffix(".csv"),
            ("curve", "degrid", "dilation", "drift", "degrid_3d", "straightness"),
            table,
        )


if __name__ == "__main__":
    main()
