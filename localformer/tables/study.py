"""`make study`: other readings of the aggregator and of FPN-MLP, and controls for why Hilbert loses.

Every arm is screened at three rates on held-out training images. A fixed rule then chooses, and the choice is
confirmed on the test set with seeds that the screening did not use.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from localformer.tables.arms import SETTINGS
from localformer.tables.layout import Layout, Row, Score, Section, Training

RATES = {
    "paper": ("5e-4", "1e-3", "2e-3"),
    "small": ("1e-3", "2e-3", "4e-3"),
    "smoke": ("1e-3", "2e-3", "4e-3"),
}
WINDOWS = {"paper": 64, "small": 16, "smoke": 4}  # a quarter of the tokens
FRESH_SEEDS = 10  # the first seed of a confirmation
LONGER = {"small": "train.epochs=30", "smoke": "train.epochs=6"}  # at paper scale, every run is long


class Arm(NamedTuple):
    label: str
    family: str
    curve: str
    switches: tuple[str, ...] = ()

    def training(self, scale: str, *more: str, seeds: int = 1, first_seed: int = 0) -> Training:
        paper = {"vit": "vit_t2", "localformer": "localformer_t2", "fpn_mlp": "fpn_mlp"}[self.family]
        base = (
            [f"experiment={paper}"] if scale == "paper" else [f"model={self.family}_nano", *SETTINGS[scale]]
        )
        if scale == "small":
            base.append("train.precision=bf16")  # twice as fast as fp32 on a CPU that has it
        return Training((*base, f"flatten={self.curve}", *self.switches, *more), seeds, first_seed=first_seed)


class Choice(NamedTuple):
    top1: float  # on the held-out images
    rate: str


VIT = Arm("ViT", "vit", "zigzag")
READINGS = (  # the first is the released one
    Arm("Localformer", "localformer", "hilbert"),
    Arm("residual", "localformer", "hilbert", ("model.residual=true",)),
    Arm("identity start", "localformer", "hilbert", ("model.identity_start=true",)),
    Arm("pointwise", "localformer", "hilbert", ("model.pointwise=true",)),
    Arm(
        "residual, in every block",
        "localformer",
        "hilbert",
        ("model.residual=true", "model.every_block=true"),
    ),
)
CONTROLS = (
    Arm("Localformer", "localformer", "zigzag"),
    Arm("Localformer", "localformer", "column"),
    Arm("taps by direction", "localformer", "hilbert", ("model.taps=direction",)),
    Arm("3x3 convolution", "localformer", "hilbert", ("model.taps=grid",)),
)
FPN_MLP = (  # the second is the released one
    Arm("FPN-MLP", "fpn_mlp", "zigzag"),
    Arm("FPN-MLP", "fpn_mlp", "hilbert"),
    Arm("taps by direction", "fpn_mlp", "hilbert", ("model.taps=direction",)),
    Arm("raster merge", "fpn_mlp", "hilbert", ("model.merge=raster",)),
    Arm("both", "fpn_mlp", "hilbert", ("model.taps=direction", "model.merge=raster")),
    Arm("9 taps", "fpn_mlp", "hilbert", ("model.kernel=9",)),
)


def screening(scale: str) -> Layout:
    def section(title: str, arms: Sequence[Arm]) -> Section:
        rows = [
            Row((arm.label, arm.curve), [Score(_screened(arm, scale, rate), "top1") for rate in RATES[scale]])
            for arm in arms
        ]
        return Section(
            f"{title}: top-1 on held-out training images",
            ["Arm", "Order"],
            [f"Rate {r}" for r in RATES[scale]],
            rows,
            [],
        )

    sections = [
        section("The aggregator", (VIT, *READINGS, *CONTROLS)),
        section("FPN-MLP", FPN_MLP),
        _windows(scale),
    ]
    notes = ["An arm is confirmed at its own best rate, once it and its rivals are screened."]
    return Layout("Study: why Hilbert loses", sections, notes)


def with_confirmations(scale: str, top1: Callable[[Training], float | None]) -> Layout:
    """`top1` gives a screening run's score, or None if it has not run."""

    def best(arms: Sequence[Arm]) -> dict[Arm, Choice]:
        """Each arm's best rate. Empty until all of these arms are screened."""
        choices: dict[Arm, list[Choice]] = {arm: [] for arm in arms}
        for arm, rate in product(arms, RATES[scale]):
            if (score := top1(_screened(arm, scale, rate))) is None:
                return {}
            choices[arm].append(Choice(score, rate))
        return {arm: max(each, key=lambda choice: choice.top1) for arm, each in choices.items()}

    readings, fpn_mlps = best((VIT, *READINGS)), best(FPN_MLP)

    def fresh(arms: Sequence[Arm], seeds: int, *more: str) -> list[tuple[Arm, Training]]:
        rates = {arm: f"optimizer.lr={choice.rate}" for arm, choice in (readings | fpn_mlps).items()}
        return [
            (arm, arm.training(scale, rates[arm], *more, seeds=seeds, first_seed=FRESH_SEEDS)) for arm in arms
        ]

    layout = screening(scale)
    sections, notes = list(layout.sections), list(layout.notes)
    if readings:
        chosen = max(READINGS, key=lambda arm: readings[arm].top1)
        arms = list(dict.fromkeys([VIT, chosen, READINGS[0]]))
        pairs = [(1, 0), (2, 0), (1, 2)] if len(arms) > 2 else [(1, 0)]
        sections.append(_confirmed("The aggregator", fresh(arms, 5), pairs))
        if scale in LONGER:
            sections.append(_confirmed(f"With {LONGER[scale]}", fresh(arms[:2], 3, LONGER[scale]), [(1, 0)]))
        notes.append(
            f"The screening chose the reading '{chosen.label}' at rate {readings[chosen].rate}, and "
            f"{readings[VIT].rate} for the ViT."
        )
    if fpn_mlps:
        changed = range(2, len(FPN_MLP))
        pairs = [(1, 0), *((row, 1) for row in changed), *((row, 0) for row in changed)]
        sections.append(_confirmed("FPN-MLP", fresh(FPN_MLP, 5), pairs))
    return replace(layout, sections=sections, notes=notes)


def _windows(scale: str) -> Section:
    """Windows alone: on so few tokens, pooled keys would leave a window little short of full attention."""
    switches = (f"model.window={WINDOWS[scale]}", "model.pool=0")
    arms = [Arm("ViT with windows", "vit", curve, switches) for curve in ("zigzag", "hilbert", "random")]
    runs = [(arm, arm.training(scale, seeds=3, first_seed=FRESH_SEEDS)) for arm in (VIT, *arms)]
    return _confirmed("Windows, from scratch", runs, [(2, 1), (2, 3), (1, 0), (2, 0), (3, 0)])


def _screened(arm: Arm, scale: str, rate: str) -> Training:
    return arm.training(scale, "dataset.holdout=0.1", f"optimizer.lr={rate}")


def _confirmed(title: str, runs: Sequence[tuple[Arm, Training]], pairs: Sequence[tuple[int, int]]) -> Section:
    rows = [Row((arm.label, arm.curve), [Score(training, "top1")]) for arm, training in runs]
    return Section(f"{title}: the test set", ["Arm", "Order"], ["Top-1"], rows, pairs)
