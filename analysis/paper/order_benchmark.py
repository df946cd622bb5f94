"""`make orders`: which order suits which mixer of tokens.

Each mixer has one learning rate for all of its orders. It is chosen on held-out images along the shuffle, which
favours no contender, and the orders are then compared on fresh seeds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from localformer.reports.cells import Scored, difference_cell
from localformer.reports.sheet import Cell
from localformer.runs.metrics import SCORES
from localformer.runs.record import RunRecord
from paper.layout import Evaluation, Layout, Row, Score, Section, Training
from paper.order_arms import CROSSED, Data, Mixer
from paper.study_steps import FRESH_SEEDS, RateSweep

SEEDS = 3
WIDENINGS = 2  # the most learning rates that are added to a search whose best value is at its edge
Results = Callable[[Training], Sequence[RunRecord | None]]


@dataclass
class Benchmark:
    """`results(arm)` gives the result of each of its seeds, or None for one that is not finished."""

    data: Data
    mixers: Sequence[Mixer]
    results: Results
    lr: str | None = None  # the user's, which replaces the search
    is_forecast: bool = False  # the layout then has the later rounds too

    def __post_init__(self) -> None:
        self.sweep = RateSweep[Mixer](
            "",
            self.data.rates,
            lambda arm: self.results(arm)[0],
            self.is_forecast,
            WIDENINGS,
            self.data.score,
        )
        self.column = f"At {self.data.size}"

    def layout(self) -> Layout:
        """The benchmark as far as its finished runs have decided it."""
        ready = {each.key: each for each in self.mixers if self.lr or self.sweep.allows(each.screened)}
        sections = [self._orders(mixer) for mixer in ready.values()]
        sections += [
            self._against(mixer, ready[key])
            for mixer in ready.values()
            for key in mixer.against
            if key in ready
        ]
        if not self.lr:
            screened = list(dict.fromkeys(mixer.screened for mixer in self.mixers))
            sections += [self.sweep.section("The learning rates", screened), *self.sweep.possible(screened)]
            if {"scan", "plain_scan"} <= ready.keys():
                sections.append(self._choice(ready["scan"], ready["plain_scan"]))
        return Layout(f"Orders and mixers on {self.data.name}", sections, list(self._notes(ready)))

    def confirmed(self, mixer: Mixer, order: str) -> Training:
        lr = self.lr or self.sweep.best_rate(mixer.screened)
        return mixer.along(order).training("", f"optimizer.lr={lr}", seeds=SEEDS, first_seed=FRESH_SEEDS)

    def _notes(self, ready: dict[str, Mixer]) -> Iterator[str]:
        for mixer in ready.values():
            first, *others = mixer.orders
            differs = {order: self._differs(mixer, order, first) for order in others}
            if differs.get("shuffle") is False:
                told = " and ".join(order for order in others if differs[order])
                outcome = f"although it tells {told} from {first}" if told else "so it is no test of orders"
                yield f"{mixer.label}: this mixer does not tell the shuffle from {first}, {outcome}."
        if self.data.larger:
            yield "Larger images are scored without fine-tuning, with positions resized in 2-D."
        yield f"The score is {SCORES[self.data.score]}. The shuffle follows each run's seed."
        yield from self.sweep.cautions()

    def _differs(self, mixer: Mixer, *orders: str) -> bool | None:
        """Whether the 95% interval of the two orders' difference excludes 0, or None if there is no interval yet."""
        records = [self.results(self.confirmed(mixer, order)) for order in orders]
        scores = [{each.training.seed: Scored(each.score, each) for each in arm if each} for arm in records]
        cell = difference_cell(*scores) if all(map(all, records)) else None
        if isinstance(cell, Cell) and cell.low95 is not None and cell.high95 is not None:
            return not cell.low95 <= 0 <= cell.high95
        is_the_same = isinstance(cell, Cell) and cell.n != 1 and cell.value == 0  # for every seed
        return False if is_the_same else None

    def _screenings(self, *mixers: Mixer) -> list[Training]:
        return [] if self.lr else self.sweep.runs(*(mixer.screened for mixer in mixers))

    def _orders(self, mixer: Mixer) -> Section:
        larger, key, rows = self.data.larger if mixer.is_resized else (), self.data.score, []
        for order in mixer.orders:
            arm = self.confirmed(mixer, order)
            resized = Evaluation(arm, larger, curves=(), resize=("grid",))
            scores = [Score(arm, key), *(Score(resized, key, cell=(side, "grid")) for side in larger)]
            rows.append(Row((mixer.shown(order),), scores))
        pairs = [(index, 0) for index in range(1, len(rows))]
        if set(CROSSED) <= set(mixer.orders[1:]):
            pairs.append((mixer.orders.index(CROSSED[1]), mixer.orders.index(CROSSED[0])))
        is_chosen = self.lr or mixer.screened in self.sweep.screened
        lr = f"lr {self.lr or self.sweep.best_rate(mixer.screened)}" if is_chosen else "its best lr"
        columns = [self.column, *(f"At {side}" for side in larger)]
        title = f"{mixer.label}, at {lr}"
        return Section(
            title, ["Order"], columns, rows, pairs, after=self._screenings(mixer), unprinted=columns[1:]
        )

    def _against(self, mixer: Mixer, other: Mixer) -> Section:
        """Two blocks along the same orders. A block that reads no order is compared with each of them."""
        arms = [
            ((mixer, own), (other, theirs))
            for own, theirs in product(mixer.orders, other.orders)
            if own == theirs or not (mixer.reads_order and other.reads_order)
        ]
        listed = list(dict.fromkeys(arm for both in zip(*arms, strict=True) for arm in both))
        rows = [
            Row((each.label, each.shown(order)), [Score(self.confirmed(each, order), self.data.score)])
            for each, order in listed
        ]
        pairs = [(listed.index(first), listed.index(second)) for first, second in arms]
        title = f"{mixer.label} against {other.label.lower()}"
        return Section(
            title, ["Mixer", "Order"], [self.column], rows, pairs, after=self._screenings(mixer, other)
        )

    def _choice(self, *blocks: Mixer) -> Section:
        """How the scan's default is chosen: the better block along the shuffle, and then its best order."""
        is_known = all(block in self.sweep.screened for block in blocks)
        block = max(blocks, key=self.sweep.best_score) if is_known else blocks[0]
        arms = {
            order: self.sweep.held_out(block.along(order), self.sweep.best_rate(block))
            for order in blocks[0].orders
        }
        rows = [Row((block.label, order), [Score(arm, self.data.score)]) for order, arm in arms.items()]
        section = Section(
            self.sweep.title("The better block's orders"), ["Mixer", "Order"], [self.column], rows, []
        )
        return replace(section, after=self._screenings(*blocks))
