"""Choosing a setting on held-out images, so that fresh seeds can confirm it on the test set.

`localformer-compare --select` and the project's own study both choose here.
"""

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from localformer.errors import require
from localformer.runs.summaries import Scored

Values = tuple[Any, ...]  # one for each of the settings that are chosen
NOT_HELD_OUT = (
    "A choice that is made on test scores inflates them, so settings are chosen only on held-out images. "
    "Repeat the sweep with dataset.holdout=0.1."
)


@dataclass(frozen=True)
class Screening:
    """One arm's held-out scores, by the values that it was tried with and then by seed."""

    arm: str
    keys: Sequence[str]
    scores: Mapping[Values, Mapping[int, Scored]]
    failures: Mapping[Values, Collection[int]] = field(default_factory=dict)  # the seeds that gave no score

    def __post_init__(self) -> None:
        require(
            all(each.record.is_held_out for seeds in self.scores.values() for each in seeds.values()),
            NOT_HELD_OUT,
        )

    def mean(self, values: Values) -> float:
        return statistics.fmean(each.value for each in self.scores[values].values())

    @property
    def best(self) -> Values:
        """The best mean among the values that failed on the least share of their seeds. Of equals, the first."""
        return max(
            self.scores,
            key=lambda values: (len(self.scores[values]) / len(self.seeds(values)), self.mean(values)),
        )

    def seeds(self, values: Values) -> set[int]:
        return {*self.scores[values], *self.failures.get(values, ())}

    def edges(self) -> Iterator[str]:
        """The settings whose best value is the least or the greatest that was tried."""
        for place, (key, best) in enumerate(zip(self.keys, self.best, strict=True)):
            tried = {values[place] for values in self.scores}
            is_a_range = len(tried) > 1 and all(type(value) in (int, float) for value in tried)
            if is_a_range and best in (min(tried), max(tried)) and best != 0:  # nothing lies below 0
                yield f"{key}={best:g}"


def cautions(screenings: Sequence[Screening]) -> Iterator[str]:
    """What weakens a comparison of these arms."""
    if at_edge := [
        f"{each.arm} ({', '.join(edges)})" for each in screenings if (edges := list(each.edges()))
    ]:
        yield f"The best value lies at the edge of the grid, so a better one may lie beyond it: {'; '.join(at_edge)}."
    trials = [
        {(values, seed) for values in each.scores for seed in each.seeds(values)} for each in screenings
    ]
    if fewer := [
        each.arm for each, tried in zip(screenings, trials, strict=True) if tried != set().union(*trials)
    ]:
        yield f"The arms had different grids or seeds, which favours those with more. Tried less: {'; '.join(fewer)}."


def first_fresh_seed(screened: Collection[int]) -> int:
    """The next multiple of 10, so that no seed both chooses and confirms."""
    return max(screened) // 10 * 10 + 10
