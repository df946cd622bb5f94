"""Tables 1 to 3, which need no training: each is computed from its definition."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from drawing.shapes import SHAPES, toy_image
from localformer.curves import flatten, order
from localformer.machine import cores
from localformer.measures import degrid, dilation, dtw_distance, scale_robustness
from localformer.reports.sheet import Block, Cell, Sheet
from paper import reported
from paper.layout import unnumbered

STUDIED = ("zigzag", "hilbert", "morton", "snake", "random")  # the paper's three, and our two controls
LABELS = ["Curve", "Source"]
ORDERS = range(1, 7)
FORMULAS: dict[str, tuple[str, Callable[[int], float]]] = {
    "zigzag": ("4^n - 2^(n+1) + 2", lambda n: 4**n - 2 ** (n + 1) + 2),
    "morton": ("2^n - 2^-n", lambda n: 2**n - 2**-n),
    "hilbert": ("6", lambda n: 6),
}


def _cell(value: float, digits: int = 2) -> Cell:
    return Cell(f"{value:.{digits}f}", float(value))


def _sheet(title: str, blocks: list[Block], notes: list[str]) -> Sheet:
    shown = f" {blocks[0].title}." if len(blocks) == 1 else ""
    caption = (
        f"{unnumbered(title)}.{shown} The values are computed from the curves, and need no data or seeds."
    )
    return Sheet(title, blocks, notes, for_paper=Sheet(caption, blocks, notes))


def studied(extra: Sequence[str] = ()) -> list[str]:
    """The curves of the study, then the extra ones, each once."""
    for curve in extra:
        order(curve, 2, 2)  # refuses an unknown name before the work
    return list(dict.fromkeys([*STUDIED, *extra]))


def table1(extra: Sequence[str] = ()) -> Sheet:
    paper, rows, equal = reported.of_table(1), list[list[str | Cell]](), list[bool]()
    for curve in studied(extra):
        values = degrid(order(curve, 32, 32), (32, 32))
        ours = [_cell(100 * float((values < float(limit)).double().mean())) for limit in paper["thresholds"]]
        rows.append([curve, "measured", *ours])
        if theirs := paper["shares"].get(curve):
            rows.append([curve, "paper's", *theirs])
            equal += [cell.text == text for cell, text in zip(ours, theirs, strict=True)]
    notes = [
        f"{sum(equal)} of the paper's {len(equal)} cells equal the measured ones to the printed digit.",
        "DeGrid is the mean distance from a cell to its neighbours at 1 and 2 steps along the curve (Eq. 13), "
        "on a 32x32 grid whose side counts as 1. Higher shares are better.",
    ]
    block = Block(
        "Share of cells (%) whose DeGrid is under each threshold", LABELS, paper["thresholds"], rows
    )
    return _sheet("Table 1: how much of the grid each curve keeps", [block], notes)


def table2(extra: Sequence[str] = ()) -> Sheet:
    rows, ratios = list[list[str | Cell]](), list[list[str | Cell]]()
    for curve in studied(extra):
        grids = [(order(curve, 2**n, 2**n), (2**n, 2**n)) for n in ORDERS]
        rows.append([curve, "measured", *(_cell(dilation(*grid)) for grid in grids)])
        if curve in FORMULAS:
            text, formula = FORMULAS[curve]
            rows.append([curve, f"paper's: {text}", *(_cell(formula(n)) for n in ORDERS)])
        ratios.append(
            [curve, *(_cell(scale_robustness(*grids[i], *grids[i + 1]), 3) for i in range(len(grids) - 1))]
        )
    notes = [
        "Dilation is the largest squared distance between two cells, over their distance along the curve. "
        "Lower is better. The paper's limits are 6 for hilbert, and infinity for zigzag and morton.",
        "The paper calls hilbert's 6 a lower bound. It is an upper bound, and the limit.",
        "The paper's formula for morton counts n in bits of the whole index, twice the n of the others. "
        "On the same grid, morton and zigzag are equal.",
        "The paper's limits of scale robustness are 1 for hilbert and 1/4 for zigzag (Eqs. 11 and 12).",
    ]
    blocks = [
        Block("Dilation on a grid of side 2^n", LABELS, [f"n={n}" for n in ORDERS], rows),
        Block(
            "Scale robustness: dilation at n over dilation at n+1",
            ["Curve"],
            [f"n={n}" for n in ORDERS[:-1]],
            ratios,
        ),
    ]
    return _sheet("Table 2: dilation", blocks, notes)


def table3(extra: Sequence[str] = ()) -> Sheet:
    paper = reported.of_table(3)
    pairs, curves = paper["pairs"], studied(extra)

    def distance(case: tuple[str, str, str]) -> float:
        shape, curve, pair = case
        first, second = (
            flatten(toy_image(shape, name[0] == "L", int(name[1:])), curve) for name in pair.split("-")
        )
        return dtw_distance(first, second)

    cases = list(product(SHAPES, curves, pairs))
    with ThreadPoolExecutor(cores()) as pool:
        ours = dict(zip(cases, pool.map(distance, cases), strict=True))
    rows, gaps = list[list[str | Cell]](), list[float]()
    for shape, curve in product(SHAPES, curves):
        rows.append([shape, curve, "measured", *(_cell(ours[shape, curve, pair]) for pair in pairs)])
        if theirs := paper["distances"][shape].get(curve):
            rows.append([shape, curve, "paper's", *theirs])
            gaps += [
                abs(ours[shape, curve, pair] / float(x) - 1) for pair, x in zip(pairs, theirs, strict=True)
            ]

    def wins(curve: str, other: str) -> str:
        count = sum(
            ours[shape, curve, pair] < ours[shape, other, pair] for shape, pair in product(SHAPES, pairs)
        )
        return f"{curve} beats {other} in {count} of {len(SHAPES) * len(pairs)}"

    contests = ("hilbert", "zigzag"), ("morton", "zigzag"), ("hilbert", "morton"), ("hilbert", "snake")
    notes = [
        f"Lower is better. As measured, {'; '.join(wins(*contest) for contest in contests)}.",
        "The shapes are our reading (Figure 4): the paper does not specify them, and their sizes were fitted to "
        f"its values. The measured values differ from its {len(gaps)} values by {statistics.fmean(gaps):.0%} on "
        f"average, and by {max(gaps):.0%} at most.",
        "L32 is the large shape at 32x32 pixels, and S128 the small one at 128x128. The pairs are our reading too.",
    ]
    block = Block("DTW distance between two flattened images", ["Shape", *LABELS], pairs, rows)
    return _sheet("Table 3: robustness to scale", [block], notes)
