"""`make orders`: which order suits which mixer of tokens.

Each mixer has one rate for all of its orders. It is chosen on held-out images along the shuffle, which favours
neither contender, and the orders are then compared on fresh seeds. Where Hilbert loses to rows, both are trained
again with weights for each direction, which tests the cause that we found for FPN-MLP.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from localformer.config.families import PRESETS
from localformer.curves.names import in_turn
from localformer.runs.record import RunRecord
from localformer.runs.selection import Screening, Values, cautions
from localformer.runs.sheet import Cell, Scored, difference_cell
from paper.arms import DATA, SETTINGS
from paper.layout import Evaluation, Layout, Row, Score, Section, Training
from paper.study_steps import FRESH_SEEDS

ORDERS = ("zigzag", "hilbert", "shuffle")  # the first is the baseline
SEEDS = 3
HELD_OUT = "dataset.holdout=0.1"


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
    remedy: str | None = None  # the setting that gives it weights for each direction
    is_resized: bool = True


@dataclass
class Benchmark:
    """`results(arm)` gives the result of each of its seeds, or None for one that is not finished."""

    scale: str
    results: Callable[[Training], Sequence[RunRecord | None]]
    own_curves: Sequence[str] = ()
    own_models: Sequence[str] = ()

    def layout(self) -> Layout:
        """The benchmark as far as its finished runs have decided it."""
        mixers, rates = list(self._mixers()), SCALES[self.scale].rates
        screened = {mixer: found for mixer in mixers if (found := self._screening(mixer))}
        sections, notes = [], []
        for mixer, screening in screened.items():
            rate = next(rate for rate in rates if (float(rate),) == screening.best)
            sections.append(self._orders(mixer, rate))
            if (gap := self._against_zigzag(mixer, "shuffle", rate)) and gap[0] <= 0 <= gap[1]:
                notes.append(
                    f"{mixer.label} does not tell the shuffle from zigzag, so it is no test of orders."
                )
            if mixer.remedy and (gap := self._against_zigzag(mixer, "hilbert", rate)) and gap[1] < 0:
                sections += self._remedy(mixer, mixer.remedy, rate)
        rows = [
            Row((mixer.label,), [Score(self._held_out(mixer, "shuffle", rate), "top1") for rate in rates])
            for mixer in mixers
        ]
        title = "The rates: top-1 along the shuffle, on held-out training images"
        sections.append(Section(title, ["Mixer"], [f"Rate {rate}" for rate in rates], rows, []))
        notes += [
            "Larger images are scored untuned, with positions resized in 2-D. The shuffle follows each run's seed.",
            *cautions(list(screened.values())),
        ]
        return Layout(f"Orders and mixers on {DATA[self.scale]}", sections, notes)

    def _mixers(self) -> Iterator[Mixer]:
        scale = SCALES[self.scale]

        def orders(*more: str, takes_several: bool = False) -> tuple[str, ...]:
            own = [curve for curve in self.own_curves if takes_several or len(in_turn(curve)) == 1]
            return tuple(dict.fromkeys([*ORDERS, *more, *own]))

        scans = orders("zigzag+column", "hilbert+hilbert_transposed", takes_several=True)
        yield Mixer("Scan", (f"model=scan_{scale.size}",), scans, "model.by_direction=true")
        yield Mixer("Convolution", (f"model=localformer_{scale.size}",), orders(), "model.taps=direction")
        # Windows alone: on so few tokens, pooled keys would bring a window close to full attention.
        windows = (f"model=vit_{scale.size}", f"model.window={scale.window}", "model.pool=0")
        yield Mixer("Windows", windows, orders(takes_several=True))
        for name in dict.fromkeys(self.own_models):
            # The nanos' recipe comes with their config, and a user's model must have the same.
            base = "vit_nano" if scale.size == "nano" else "timm"
            settings = (f"model={name}",) if name in PRESETS else (f"model={base}", f"model.name={name}")
            yield Mixer(name, settings, orders(), is_resized=False)

    def _words(self, mixer: Mixer, order: str, rate: str, *more: str) -> tuple[str, ...]:
        return (
            *mixer.settings,
            *SCALES[self.scale].settings,
            f"flatten={order}",
            f"optimizer.lr={rate}",
            *more,
        )

    def _held_out(self, mixer: Mixer, order: str, rate: str, *more: str) -> Training:
        return Training(self._words(mixer, order, rate, *more, HELD_OUT), 1, is_screening=True)

    def _confirmed(self, mixer: Mixer, order: str, rate: str, *more: str) -> Training:
        return Training(self._words(mixer, order, rate, *more), SEEDS, first_seed=FRESH_SEEDS)

    def _scores(self, arm: Training) -> dict[int, Scored] | None:
        """By seed, once every seed is finished."""
        records = self.results(arm)
        scores = {each.config.seed: Scored(each.score, each) for each in records if each}
        return scores if len(scores) == len(records) else None

    def _screening(self, mixer: Mixer) -> Screening | None:
        scores: dict[Values, dict[int, Scored]] = {}
        for rate in SCALES[self.scale].rates:
            if (found := self._scores(self._held_out(mixer, "shuffle", rate))) is None:
                return None
            scores[float(rate),] = found
        return Screening(mixer.label, ["optimizer.lr"], scores)

    def _against_zigzag(self, mixer: Mixer, order: str, rate: str) -> tuple[float, float] | None:
        """The 95% interval of this order minus zigzag, once both are finished."""
        ours, zigzags = (self._scores(self._confirmed(mixer, each, rate)) for each in (order, "zigzag"))
        cell = ours and zigzags and difference_cell(ours, zigzags)
        if isinstance(cell, Cell) and cell.low95 is not None and cell.high95 is not None:
            return cell.low95, cell.high95
        return None

    def _orders(self, mixer: Mixer, rate: str) -> Section:
        own, *larger = SCALES[self.scale].sides
        larger = larger if mixer.is_resized else []
        rows = []
        for order in mixer.orders:
            arm = self._confirmed(mixer, order, rate)
            resized = Evaluation(arm, tuple(larger), curves=(), resize=("grid",))
            scores = [Score(arm, "top1"), *(Score(resized, "top1", cell=(side, "grid")) for side in larger)]
            rows.append(Row((order,), scores))
        pairs = [(index, 0) for index in range(1, len(rows))]
        if "zigzag+column" in mixer.orders and "hilbert+hilbert_transposed" in mixer.orders:
            pairs.append(
                (mixer.orders.index("hilbert+hilbert_transposed"), mixer.orders.index("zigzag+column"))
            )
        columns = [f"At {side}" for side in (own, *larger)]
        return Section(f"{mixer.label}, at the rate {rate}", ["Order"], columns, rows, pairs)

    def _remedy(self, mixer: Mixer, remedy: str, rate: str) -> Iterator[Section]:
        title, orders = f"{mixer.label} with weights for each direction", ("zigzag", "hilbert")
        tried = [self._held_out(mixer, order, rate, remedy) for order in orders]
        rows = [Row((order,), [Score(arm, "top1")]) for order, arm in zip(orders, tried, strict=True)]
        yield Section(f"{title}: held-out training images", ["Order"], ["Top-1"], rows, [])
        if all(map(self._scores, tried)):
            rows = [
                Row((order, weights), [Score(self._confirmed(mixer, order, rate, *more), "top1")])
                for weights, more in (("shared", ()), ("by direction", (remedy,)))
                for order in orders
            ]
            yield Section(
                f"{title}: the test set", ["Order", "Weights"], ["Top-1"], rows, [(2, 0), (3, 1), (3, 2)]
            )
