"""A section of a table as a paper prints it: each row's differences stand beside it or below it."""

from collections.abc import Iterator
from dataclasses import replace

from localformer.reports.sheet import NOTHING, Block, Cell
from paper.layout import Section

Line = list[str | Cell]


def for_paper(section: Section, scores: Block, differences: Block | None = None) -> Block:
    """With one compared column, the differences get a column. With several, they get rows."""
    scores = _without_empty_columns(scores.without("paper's params (M)", "paper's top-5"))
    scores = scores.without(*section.unprinted)
    if differences is None:
        return scores
    differences = _without_empty_columns(differences.without(*section.unprinted))
    compared = [name for name in differences.columns if name in section.columns]
    if len(compared) != 1:  # the paper's figures would double the columns
        scores = scores.without(*(name for name in scores.columns if name not in section.columns))
        return replace(scores, rows=list(_below(section, scores, differences)))
    papers = ["paper's difference"] * (len(differences.columns) - 1)
    columns = [*scores.columns, "difference", *papers, "from"]
    return replace(scores, columns=columns, rows=list(_beside(section, scores, differences)))


def _without_empty_columns(block: Block) -> Block:
    cells = list(zip(*block.rows, strict=True))[len(block.labels) :]
    return block.without(
        *(name for name, own in zip(block.columns, cells, strict=True) if {*own} == {NOTHING})
    )


def _differences_of(index: int, section: Section, differences: Block) -> Iterator[tuple[str, Line]]:
    """Each with the row that it subtracts, which is named by the labels in which the two differ."""
    for (first, second), (_, _, *cells) in zip(section.pairs, differences.rows, strict=True):
        if first == index:
            labels = zip(section.rows[first].labels, section.rows[second].labels, strict=True)
            yield ", ".join(other for own, other in labels if other != own), cells


def _beside(section: Section, scores: Block, differences: Block) -> Iterator[Line]:
    for index, row in enumerate(scores.rows):
        found = [[*cells, name] for name, cells in _differences_of(index, section, differences)]
        first, *others = found or [[""] * (len(differences.columns) + 1)]
        yield [*row, *first]
        yield from ([*[""] * len(row), *other] for other in others)


def _below(section: Section, scores: Block, differences: Block) -> Iterator[Line]:
    for index, row in enumerate(scores.rows):
        yield list(row)
        for name, cells in _differences_of(index, section, differences):
            by_column = dict(zip(differences.columns, cells, strict=True))
            labels = [""] * (len(scores.labels) - 1) + [f"minus {name}"]
            yield [*labels, *(by_column.get(column, "") for column in scores.columns)]
