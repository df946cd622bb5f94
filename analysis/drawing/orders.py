"""The figure of `make orders`: each order's top-1 minus zigzag's, by mixer and by image size."""

from pathlib import Path

from localformer.plotting import PALETTE, figure, wrapped
from localformer.runs.sheet import Cell, Sheet


def draw_orders(sheet: Sheet, stem: Path) -> bool:
    """False if no difference has an interval yet."""
    lines = [
        (f"{block.title.partition(',')[0]}: {row[0]}", dict(zip(block.columns, row[2:], strict=True)))
        for block in sheet.blocks
        for row in block.rows
        if block.title.endswith(": differences") and row[1] == "zigzag"
    ]
    if not any(
        isinstance(cell, Cell) and cell.low95 is not None for _, cells in lines for cell in cells.values()
    ):
        return False
    sizes = list(lines[0][1])
    mixers = list(dict.fromkeys(name.partition(":")[0] for name, _ in lines))
    with figure(stem, size=(8, 1.1 + 0.25 * len(lines))) as page:
        panels = page.subplots(1, len(sizes), sharey=True, squeeze=False)[0]
        for axes, size in zip(panels, sizes, strict=True):
            axes.axvline(0, color="0.7", linewidth=0.8)
            axes.set(title=f"{size} pixels, {'as trained' if size == sizes[0] else 'untuned'}")
            for index, (name, cells) in enumerate(lines):
                if isinstance(cell := cells.get(size), Cell) and cell.low95 is not None:
                    colour = PALETTE[mixers.index(name.partition(":")[0]) % len(PALETTE)]
                    ends = [cell.low95, cell.value, cell.high95]
                    axes.plot(ends, [index] * 3, color=colour, marker="o", ms=4, markevery=[1])
        panels[0].set_yticks(range(len(lines)), [wrapped(name, 40, lines=1) for name, _ in lines])
        panels[0].set_ylim(len(lines) - 0.5, -0.5)
        page.supxlabel("top-1 minus that of zigzag, in points, with its 95% interval", size=8)
        page.suptitle(sheet.title)
    return True
