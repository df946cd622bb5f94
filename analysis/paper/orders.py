"""`make orders`: which order suits which mixer of tokens.

Each mixer has one rate for all of its orders. It is chosen on held-out images along the shuffle, which favours
neither contender, and the orders are then compared on fresh seeds. Where Hilbert loses to rows, both are trained
again with weights for each direction, which tests the cause that we found for FPN-MLP.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from localformer.config.families import PRESETS
from localformer.curves.names import in_turn
from localformer.runs.record import RunRecord
from localformer.runs.sheet import Cell, Scored, difference_cell
from paper.arms import DATA, SETTINGS
from paper.layout import Evaluation, Layout, Row, Score, Section, Training
from paper.study_steps import RateSweep

ORDERS = ("zigzag", "hilbert", "shuffle")  # the first is the baseline
CROSSED = ("zigzag+column", "hilbert+hilbert_transposed")  # a scan also takes these
SEEDS = 3


class Scale(NamedTuple):
    size: str
    settings: tuple[str, ...]
    sides: tuple[int, ...]  # trained, and 1.5 and 2 times that
    window: int  # a quarter of the tokens
    rates: tuple[str, ...]


SCALES = {
    "paper": Scale("t16", (), (224, 336, 448), 49, ("5e-4", "1e-3", "2e-3")),
    "medium": Scale("t16", ("dataset=imagenet100",), (224, 336, 448), 49, ("5e-4", "1e-3", "2e-3")),
    "small": Scale("nano", SETTINGS["small"], (32, 48, 64), 16, ("2e-3", "4e-3", "8e-3")),
    "smoke": Scale("nano", SETTINGS["smoke"], (8, 12, 16), 4, ("2e-3", "8e-3")),
}


class Mixer(NamedTuple):
    label: str
    settings: tuple[str, ...]
    orders: tuple[str, ...]
    remedy: tuple[str, ...] = ()  # the setting that gives it weights for each direction
    is_resized: bool = True
    curve: str = "shuffle"  # its rate is chosen along this one

    @property
    def name(self) -> str:
        return self.label

    def along(self, curve: str, *more: str) -> "Mixer":
        return self._replace(curve=curve, settings=(*self.settings, *more))

    def training(self, scale: str, *more: str, seeds: int = 1, first_seed: int = 0) -> Training:
        words = (*self.settings, *SCALES[scale].settings, f"flatten={self.curve}", *more)
        return Training(words, seeds, first_seed=first_seed)


@dataclass
class Benchmark:
    """`results(arm)` gives the result of each of its seeds, or None for one that is not finished."""

    scale: str
    results: Callable[[Training], Sequence[RunRecord | None]]
    own_curves: Sequence[str] = ()
    own_models: Sequence[str] = ()
    is_forecast: bool = False  # the layout then has the later rounds too

    def __post_init__(self) -> None:
        self.sweep = RateSweep[Mixer](
            self.scale, SCALES[self.scale].rates, lambda arm: self.results(arm)[0], self.is_forecast
        )

    def layout(self) -> Layout:
        """The benchmark as far as its finished runs have decided it."""
        mixers, sections, notes = list(self._mixers()), [], []
        for mixer in filter(self.sweep.allows, mixers):
            sections.append(self._orders(mixer))
            if (gap := self._against_zigzag(mixer, "shuffle")) and gap[0] <= 0 <= gap[1]:
                notes.append(
                    f"{mixer.label}: this mixer does not tell the shuffle from zigzag, so it is no test of orders."
                )
            if mixer.remedy and (gap := self._against_zigzag(mixer, "hilbert")) and gap[1] < 0:
                sections += self._remedy(mixer)
            elif mixer.remedy and self.is_forecast and not self._is_finished(mixer, "hilbert", "zigzag"):
                sections += [replace(each, condition="if Hilbert loses") for each in self._remedy(mixer)]
        sections.append(self.sweep.section("The rates", mixers))
        notes += [
            "Larger images are scored untuned, with positions resized in 2-D. The shuffle follows each run's seed.",
            *self.sweep.cautions(),
        ]
        return Layout(f"Orders and mixers on {DATA[self.scale]}", sections, notes)

    def _mixers(self) -> Iterator[Mixer]:
        scale = SCALES[self.scale]

        def orders(*more: str, takes_several: bool = False) -> tuple[str, ...]:
            own = [curve for curve in self.own_curves if takes_several or len(in_turn(curve)) == 1]
            return tuple(dict.fromkeys([*ORDERS, *more, *own]))

        scans = orders(*CROSSED, takes_several=True)
        yield Mixer("Scan", (f"model=scan_{scale.size}",), scans, ("model.by_direction=true",))
        yield Mixer("Convolution", (f"model=localformer_{scale.size}",), orders(), ("model.taps=direction",))
        # Windows alone: on so few tokens, pooled keys would bring a window close to full attention.
        windows = (f"model=vit_{scale.size}", f"model.window={scale.window}", "model.pool=0")
        yield Mixer("Windows", windows, orders(takes_several=True))
        for name in dict.fromkeys(self.own_models):
            # The nanos' recipe comes with their config, and a user's model must have the same.
            base = "vit_nano" if scale.size == "nano" else "timm"
            settings = (f"model={name}",) if name in PRESETS else (f"model={base}", f"model.name={name}")
            yield Mixer(name, settings, orders(), is_resized=False)

    def _confirmed(self, mixer: Mixer, order: str, *more: str) -> Training:
        return self.sweep.at_best_rate(mixer.along(order, *more), seeds=SEEDS, rate_of=mixer)

    def _scores(self, arm: Training) -> dict[int, Scored] | None:
        """By seed, once every seed is finished."""
        records = self.results(arm)
        scores = {each.training.seed: Scored(each.score, each) for each in records if each}
        return scores if len(scores) == len(records) else None

    def _is_finished(self, mixer: Mixer, *orders: str) -> bool:
        return all(self._scores(self._confirmed(mixer, order)) for order in orders)

    def _against_zigzag(self, mixer: Mixer, order: str) -> tuple[float, float] | None:
        """The 95% interval of this order minus zigzag, once both are finished."""
        ours, zigzags = (self._scores(self._confirmed(mixer, each)) for each in (order, "zigzag"))
        cell = ours and zigzags and difference_cell(ours, zigzags)
        if isinstance(cell, Cell) and cell.low95 is not None and cell.high95 is not None:
            return cell.low95, cell.high95
        return None

    def _orders(self, mixer: Mixer) -> Section:
        own, *larger = SCALES[self.scale].sides
        larger = larger if mixer.is_resized else []
        rows = []
        for order in mixer.orders:
            arm = self._confirmed(mixer, order)
            resized = Evaluation(arm, tuple(larger), curves=(), resize=("grid",))
            scores = [Score(arm, "top1"), *(Score(resized, "top1", cell=(side, "grid")) for side in larger)]
            rows.append(Row((order,), scores))
        pairs = [(index, 0) for index in range(1, len(rows))]
        if set(CROSSED) <= set(mixer.orders):
            pairs.append((mixer.orders.index(CROSSED[1]), mixer.orders.index(CROSSED[0])))
        rate = f"the rate {self.sweep.best_rate(mixer)}" if mixer in self.sweep.screened else "its best rate"
        columns = [f"At {side}" for side in (own, *larger)]
        return Section(
            f"{mixer.label}, at {rate}", ["Order"], columns, rows, pairs, after=self.sweep.runs(mixer)
        )

    def _remedy(self, mixer: Mixer) -> Iterator[Section]:
        title, orders = f"{mixer.label} with weights for each direction", ("zigzag", "hilbert")
        columns, rate = [f"At {SCALES[self.scale].sides[0]}"], self.sweep.best_rate(mixer)
        tried = {order: self.sweep.held_out(mixer.along(order, *mixer.remedy), rate) for order in orders}
        rows = [Row((order,), [Score(arm, "top1")]) for order, arm in tried.items()]
        yield Section(f"{title}: top-1 on held-out training images", ["Order"], columns, rows, [])
        if self.is_forecast or all(map(self._scores, tried.values())):
            rows = [
                Row((order, weights), [Score(self._confirmed(mixer, order, *more), "top1")])
                for weights, more in (("shared", ()), ("by direction", mixer.remedy))
                for order in orders
            ]
            yield Section(
                title,
                ["Order", "Weights"],
                columns,
                rows,
                [(2, 0), (3, 1), (3, 2)],
                after=list(tried.values()),
            )
