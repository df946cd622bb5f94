"""The two steps of the study and of `make orders`: screening rates on held-out images, and confirming the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Generic, NamedTuple, Protocol, TypeVar

from localformer.runs.record import RunRecord
from localformer.runs.selection import Screening, Values, cautions, first_fresh_seed
from localformer.runs.sheet import Scored
from paper.arms import SETTINGS
from paper.layout import Row, Score, Section, Training

FRESH_SEEDS = first_fresh_seed([0])  # of a confirmation. The screening has seed 0
ResultOf = Callable[[Training], RunRecord | None]  # None for a run that is not finished


class Contender(Protocol):
    """An arm of a comparison, before its rate is chosen."""

    @property
    def label(self) -> str: ...
    @property
    def curve(self) -> str: ...
    @property
    def name(self) -> str: ...
    def training(self, scale: str, *more: str, seeds: int = 1, first_seed: int = 0) -> Training: ...


class Variant(NamedTuple):
    label: str
    family: str
    curve: str
    switches: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """For a note, where no table's title says the family."""
        is_change = self.family == "fpn_mlp" and self.switches
        return f"{'FPN-MLP with ' if is_change else ''}{self.label} along {self.curve}"

    def training(self, scale: str, *more: str, seeds: int = 1, first_seed: int = 0) -> Training:
        paper = {"vit": "vit_t2", "localformer": "localformer_t2", "fpn_mlp": "fpn_mlp"}[self.family]
        base = (
            [f"experiment={paper}"] if scale == "paper" else [f"model={self.family}_nano", *SETTINGS[scale]]
        )
        if scale == "small":
            base.append("train.precision=bf16")  # twice as fast as fp32 on a CPU that has it
        return Training((*base, f"flatten={self.curve}", *self.switches, *more), seeds, first_seed=first_seed)


A = TypeVar("A", bound=Contender)


@dataclass
class RateSweep(Generic[A]):
    """Arms that are all tried at the same rates, so that none is tuned more than another.

    A forecast does not wait for the screening. It gives the later runs any rate, since all rates cost the same.
    """

    scale: str
    rates: Sequence[str]
    result: ResultOf
    is_forecast: bool = False
    screened: dict[A, Screening] = field(default_factory=dict)

    def read(self, *arms: A) -> bool:
        """Whether all of these arms are screened. Only then are their scores kept."""
        scores: dict[A, dict[Values, dict[int, Scored]]] = {arm: {} for arm in arms}
        for arm, rate in product(arms, self.rates):
            if (record := self.result(self.held_out(arm, rate))) is None:
                return False
            scores[arm][float(rate),] = {0: Scored(record.score, record)}
        self.screened |= {arm: Screening(arm.name, ["optimizer.lr"], scores[arm]) for arm in arms}
        return True

    def allows(self, *arms: A) -> bool:
        """Whether the round after the screening of these arms is laid out."""
        return self.read(*arms) or self.is_forecast

    def runs(self, *arms: A) -> list[Training]:
        return [self.held_out(arm, rate) for arm, rate in product(arms, self.rates)]

    def best_rate(self, arm: A) -> str:
        if self.is_forecast and arm not in self.screened:
            return self.rates[-1]  # it is not the recipe's, whose runs may be in the plan already
        return next(rate for rate in self.rates if (float(rate),) == self.screened[arm].best)

    def best_score(self, arm: A) -> float:
        return self.screened[arm].mean(self.screened[arm].best)

    def at_best_rate(self, arm: A, *more: str, seeds: int, rate_of: A | None = None) -> Training:
        """`rate_of` is the screened arm whose rate it takes, if it was not screened itself."""
        rate = f"optimizer.lr={self.best_rate(rate_of or arm)}"
        return arm.training(self.scale, rate, *more, seeds=seeds, first_seed=FRESH_SEEDS)

    def cautions(self) -> list[str]:
        return list(cautions(list(self.screened.values())))

    def section(self, title: str, arms: Sequence[A], after: Sequence[Training] = ()) -> Section:
        rows = [
            Row((arm.label, arm.curve), [Score(self.held_out(arm, rate), "top1") for rate in self.rates])
            for arm in dict.fromkeys(arms)
        ]
        columns = [f"Rate {rate}" for rate in self.rates]
        return Section(
            f"{title}: top-1 on held-out training images", ["Arm", "Order"], columns, rows, [], after=after
        )

    def held_out(self, arm: A, rate: str) -> Training:
        training = arm.training(self.scale, "dataset.holdout=0.1", f"optimizer.lr={rate}")
        return replace(training, is_screening=True)


def confirmation(
    title: str,
    runs: dict[Variant, Training],
    pairs: Sequence[tuple[Variant, Variant]],
    after: Sequence[Training] = (),
) -> Section:
    """The chosen reading may be the first one, so `pairs` may repeat a pair, or pair an arm with itself."""
    rows = [Row((arm.label, arm.curve), [Score(training, "top1")]) for arm, training in runs.items()]
    row_of = list(runs).index
    compared = [(row_of(first), row_of(second)) for first, second in dict.fromkeys(pairs) if first != second]
    return Section(f"{title}: the test set", ["Arm", "Order"], ["Top-1"], rows, compared, after=after)
