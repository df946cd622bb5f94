"""The two steps of the study and of `make orders`: screening rates on held-out images, and confirming the best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from localformer.reports.cells import Scored
from localformer.reports.selection import Screening, Values, cautions, first_fresh_seed
from localformer.runs.metrics import SCORES
from localformer.runs.record import RunRecord
from paper.arms import SETTINGS
from paper.layout import Row, Score, Section, Training

FRESH_SEEDS = first_fresh_seed([0])  # of a confirmation. The screening has seed 0
ResultOf = Callable[[Training], RunRecord | None]  # None for a run that is not finished
AT_EDGE = "if its best is at an edge"


def lr_text(lr: float) -> str:
    """As in 5e-4 and 1.6e-2."""
    digits, exponent = f"{lr:.5e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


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
    widenings: int = 0  # how often an arm whose best rate is at an edge gets the next rate beyond it
    score: str = "top1"
    screened: dict[A, Screening] = field(default_factory=dict)
    added: dict[A, list[str]] = field(default_factory=dict)

    def read(self, *arms: A) -> bool:
        """Whether all of these arms are screened. Only then are their scores kept."""
        found = {}
        for arm in arms:
            if (screening := self._screening(arm)) is None:
                return False
            found[arm] = screening
        self.screened |= found
        return True

    def _screening(self, arm: A) -> Screening | None:
        scores: dict[Values, dict[int, Scored]] = {}
        for rate in self._rates(arm):
            if (record := self.result(self.held_out(arm, rate))) is None:
                return None
            scores[float(rate),] = {0: Scored(record.score, record)}
        screening = Screening(arm.name, ["optimizer.lr"], scores)
        if len(scores) == len(self.rates) + self.widenings or not any(screening.edges()):
            return screening
        factor = 0.5 if screening.best == min(scores) else 2
        self.added.setdefault(arm, []).append(lr_text(screening.best[0] * factor))
        return self._screening(arm)

    def _rates(self, arm: A) -> list[str]:
        return [*self.rates, *self.added.get(arm, ())]

    def allows(self, *arms: A) -> bool:
        """Whether the round after the screening of these arms is laid out."""
        return self.read(*arms) or self.is_forecast

    def runs(self, *arms: A) -> list[Training]:
        """A forecast includes those that widening may add, so that a budget keeps enough for them."""
        return [
            self.held_out(arm, rate) for arm in arms for rate in self._rates(arm) + self._possible_rates(arm)
        ]

    def best_rate(self, arm: A) -> str:
        if self.is_forecast and arm not in self.screened:
            return self.rates[-1]  # it is not the recipe's, whose runs may be in the plan already
        return next(rate for rate in self._rates(arm) if (float(rate),) == self.screened[arm].best)

    def best_score(self, arm: A) -> float:
        return self.screened[arm].mean(self.screened[arm].best)

    def at_best_rate(self, arm: A, *more: str, seeds: int) -> Training:
        rate = f"optimizer.lr={self.best_rate(arm)}"
        return arm.training(self.scale, rate, *more, seeds=seeds, first_seed=FRESH_SEEDS)

    def cautions(self) -> list[str]:
        """Widened searches differ in their grids by design, so those are not compared."""
        screenings = list(self.screened.values())
        groups = [[each] for each in screenings] if self.widenings else [screenings]
        return [caution for group in groups for caution in cautions(group)]

    def title(self, subject: str) -> str:
        return f"{subject}: {SCORES[self.score]} on held-out training images"

    def section(self, title: str, arms: Sequence[A], after: Sequence[Training] = ()) -> Section:
        rates = sorted({rate for arm in arms for rate in self._rates(arm)}, key=float)
        rows = [
            Row(
                (arm.label, arm.curve),
                [self._score(arm, rate) if rate in self._rates(arm) else None for rate in rates],
            )
            for arm in dict.fromkeys(arms)
        ]
        return Section(
            self.title(title), ["Arm", "Order"], [f"lr {rate}" for rate in rates], rows, [], after=after
        )

    def possible(self, arms: Sequence[A]) -> Iterator[Section]:
        """In a forecast, the runs that widening may add."""
        for arm in arms:
            if rates := self._possible_rates(arm):
                row = Row((arm.label,), [self._score(arm, rate) for rate in rates])
                yield Section(
                    f"{arm.label}, at more learning rates", ["Arm"], rates, [row], [], condition=AT_EDGE
                )

    def _possible_rates(self, arm: A) -> list[str]:
        """These are stand-ins, since all rates cost the same."""
        tried = self._rates(arm)
        left = (
            len(self.rates) + self.widenings - len(tried)
            if self.is_forecast and arm not in self.screened
            else 0
        )
        return [lr_text(max(map(float, tried)) * 2**step) for step in range(1, left + 1)]

    def _score(self, arm: A, rate: str) -> Score:
        return Score(self.held_out(arm, rate), self.score)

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
