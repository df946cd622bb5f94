"""How a table of trained models is described: its rows, and the run behind each cell."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from localformer.reports.sheet import Block

SCALES = ("paper", "medium", "matched", "small", "smoke")


@dataclass(frozen=True)
class Training:
    """One setting, which is run once for each seed."""

    overrides: tuple[str, ...]
    seeds: int  # how many, unless the user names some
    init: "Training | None" = None  # it starts from this one's run of the same seed
    command: str = "train_cls"
    first_seed: int = 0
    protected: tuple[str, ...] = ()  # the settings of its fine-tuning recipe, which ARGS does not change
    is_screening: bool = False  # it keeps its own seed, whatever SEEDS says


@dataclass(frozen=True)
class Evaluation:
    """A trained model at other sizes, untuned."""

    of: Training
    sizes: tuple[int, ...]
    curves: tuple[str, ...]  # empty: the model's own
    resize: tuple[str, ...] = ("grid", "sequence")

    @property
    def seeds(self) -> int:
        return self.of.seeds

    @property
    def first_seed(self) -> int:
        return self.of.first_seed


Arm = Training | Evaluation


@dataclass(frozen=True)
class Score:
    arm: Arm
    key: str  # in result.json
    paper: str | None = None
    cell: tuple[int | str, ...] | None = None  # of an evaluation: size, resize and, if it has several, curve


@dataclass(frozen=True)
class Row:
    labels: Sequence[str]
    scores: Sequence[Score | None]

    @property
    def name(self) -> str:
        return ", ".join(self.labels)


@dataclass(frozen=True)
class Section:
    title: str
    labels: Sequence[str]
    columns: Sequence[str]
    rows: Sequence[Row]
    pairs: Sequence[tuple[int, int]]  # rows to compare: the first minus the second
    is_the_papers: bool = True  # False where the same figures of the paper stand a second time
    after: Sequence[Training] = ()  # the screening runs that must finish before its own runs are chosen
    condition: str = ""  # in a forecast, the outcome on which it depends. Empty if it is certain
    unprinted: Sequence[str] = ()  # the columns that the LaTeX table leaves out

    def scores(self) -> list[Score]:
        return [score for row in self.rows for score in row.scores if score]

    @property
    def is_screening(self) -> bool:
        return all(isinstance(arm, Training) and arm.is_screening for arm in self.arms())

    def arms(self) -> list[Arm]:
        return [score.arm for score in self.scores()]


@dataclass(frozen=True)
class Layout:
    title: str
    sections: Sequence[Section]
    notes: Sequence[str] = ()
    quoted: Sequence[Block] = field(default=())
    remarks: Sequence[str] = ()  # notes for the user, which a paper does not print

    def arms(self) -> Iterator[Arm]:
        return (arm for section in self.sections for arm in section.arms())


def in_twos(rows: Sequence[Row]) -> list[tuple[int, int]]:
    """For rows that alternate between a baseline and the paper's method."""
    return [(i + 1, i) for i in range(0, len(rows), 2)]


def unnumbered(title: str) -> str:
    """For a caption, which LaTeX numbers itself."""
    text = re.sub(r"^Table \d+: ", "", title)
    return text[:1].upper() + text[1:]
