"""Figure 4: the 18 toy images of Table 3, as we read them."""

from itertools import product

from drawing.command import drawing, options
from drawing.shapes import SHAPES, toy_image
from localformer.plotting import figure


def main() -> None:
    columns = list(product((32, 64, 128), "LS"))
    with drawing(options(__doc__, "figure4").parse_args()) as stem, figure(stem, size=(6, 3.15)) as page:
        for shape, row in zip(SHAPES, page.subplots(len(SHAPES), len(columns)), strict=True):
            for (side, size), axes in zip(columns, row, strict=True):
                axes.imshow(toy_image(shape, size == "L", side).numpy(), cmap="gray", vmin=0, vmax=1)
                axes.set(xticks=[], yticks=[], title=f"{size}{side}" if shape == SHAPES[0] else "")
            row[0].set_ylabel(shape)


if __name__ == "__main__":
    main()
