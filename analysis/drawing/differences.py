"""The figure of `make orders`: each difference of its table, with its interval, by image size."""

from pathlib import Path

from localformer.plotting import PALETTE, figure, wrapped
from localformer.reports.cells import NO_SPREAD
from localformer.reports.sheet import Block, Cell, Sheet

Marks = tuple[float, float, float]  # an interval's low end, its mean and its high end


def draw_orders(sheet: Sheet, stem: Path, score: str) -> bool:
    """False if no difference has two seeds yet."""
    blocks = [(block, found) for block in sheet.blocks if (found := _intervals(block))]
    if not blocks:
        return False
    columns = list(dict.fromkeys(column for _, found in blocks for _, column in found))
    labels, headings = list[str](), list[int]()
    with figure(stem, size=(9, 1 + 0.2 * sum(len(block.rows) + 1 for block, _ in blocks))) as page:
        panels = page.subplots(1, len(columns), sharey=True, squeeze=False)[0]
        for number, (block, found) in enumerate(blocks):
            headings.append(len(labels))
            labels.append(block.title.removesuffix(": differences"))
            colour = PALETTE[number % len(PALETTE)]
            for (row, column), interval in found.items():
                heights = [len(labels) + row] * 3
                panels[columns.index(column)].plot(interval, heights, "o-", c=colour, ms=4, markevery=[1])
            labels += [f"{first} \N{MINUS SIGN} {second}" for first, second, *_ in block.rows]
        for axes, column in zip(panels, columns, strict=True):
            axes.axvline(0, color="0.7", linewidth=0.8, zorder=0)
            axes.set_title(f"{column} pixels, {'as trained' if column == columns[0] else 'no fine-tuning'}")
            axes.tick_params(left=False)
        panels[0].set_yticks(range(len(labels)), [wrapped(label, 60, lines=1) for label in labels])
        for index in headings:
            panels[0].get_yticklabels()[index].set_fontweight("bold")
        panels[0].set_ylim(len(labels) - 0.5, -0.5)
        page.supxlabel(f"the difference in points of {score}, with its 95% interval", size=8)
        page.suptitle(sheet.title)
    return True


def _intervals(block: Block) -> dict[tuple[int, str], Marks]:
    """By the index of the row and the name of the column."""
    return {
        (index, column): (cell.ends[0], cell.value, cell.ends[1])
        for index, row in enumerate(block.rows)
        for column, cell in zip(block.columns, row[len(block.labels) :], strict=True)
        if isinstance(cell, Cell) and (cell.low95 is not None or NO_SPREAD in cell.notes)
    }
