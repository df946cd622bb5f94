"""`make study`: other readings of the aggregator and of FPN-MLP, and controls.

Every arm is screened at three rates on held-out training images. A fixed rule then chooses, and the choice is
confirmed on the test set with seeds that the screening did not use. The chosen reading is also screened and
confirmed along zigzag, which shows whether it needs the curve. Both of these and the ViT then go
through both steps again, in longer runs with the paper's padded crop.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from paper.layout import Layout, Section, Training
from paper.study_steps import FRESH_SEEDS, RateSweep, ResultOf, Variant, confirmation

RATES = {
    "paper": ("5e-4", "1e-3", "2e-3"),
    "small": ("1e-3", "2e-3", "4e-3"),
    "smoke": ("1e-3", "2e-3", "4e-3"),
}
WINDOWS = {"paper": 64, "small": 16, "smoke": 4}  # a quarter of the tokens
LONGER = {"small": "train.epochs=30", "smoke": "train.epochs=6"}  # at paper scale, every run is long
# With LONGER, the paper's padded crop, which the nano recipe leaves out. Not every CPU has bf16.
WITH_CROP = {"small": ("augment.padding=4", "train.precision=fp32"), "smoke": ("augment.padding=1",)}


VIT = Variant("ViT", "vit", "zigzag")
AT_RANDOM = "model.identity_start=false"  # the readings and controls other than the default all start so
READINGS = (  # the chosen one is compared with the first
    Variant("random start", "localformer", "hilbert", (AT_RANDOM,)),
    Variant("residual", "localformer", "hilbert", (AT_RANDOM, "model.residual=true")),
    Variant("identity start", "localformer", "hilbert"),
    Variant("pointwise", "localformer", "hilbert", (AT_RANDOM, "model.pointwise=true")),
    Variant(
        "residual, in every block",
        "localformer",
        "hilbert",
        (AT_RANDOM, "model.residual=true", "model.every_block=true"),
    ),
)
CONTROLS = (
    Variant("random start", "localformer", "zigzag", (AT_RANDOM,)),
    Variant("random start", "localformer", "column", (AT_RANDOM,)),
    Variant("taps by direction", "localformer", "hilbert", (AT_RANDOM, "model.taps=direction")),
    Variant("3x3 convolution", "localformer", "hilbert", (AT_RANDOM, "model.taps=grid")),
)
FPN_MLP = (  # the second is the released one
    Variant("FPN-MLP", "fpn_mlp", "zigzag"),
    Variant("FPN-MLP", "fpn_mlp", "hilbert"),
    Variant("taps by direction", "fpn_mlp", "hilbert", ("model.taps=direction",)),
    Variant("raster merge", "fpn_mlp", "hilbert", ("model.merge=raster",)),
    Variant("both", "fpn_mlp", "hilbert", ("model.taps=direction", "model.merge=raster")),
    Variant("9 taps", "fpn_mlp", "hilbert", ("model.kernel=9",)),
)


def study_layout(scale: str, result: ResultOf, is_forecast: bool = False) -> Layout:
    """The study as far as the screening has decided it. A forecast has its later rounds too."""
    sweep = RateSweep[Variant](scale, RATES[scale], result, is_forecast)
    # The last reading is not yet screened along zigzag, so a forecast with it misses no run.
    chosen = READINGS[-1] if is_forecast else None
    if sweep.read(VIT, *READINGS):
        chosen = max(READINGS, key=sweep.best_score)
    sections = [*_aggregator(sweep, chosen), *_fpn_mlp(sweep), _windows(scale)]
    notes = ["An arm is confirmed at its own best learning rate, once it and its rivals are screened."]
    if chosen:
        notes.append(
            f"The screening chose the interpretation '{chosen.label}' at learning rate {sweep.best_rate(chosen)}, and "
            f"{sweep.best_rate(VIT)} for the ViT."
        )
    if chosen and scale in WITH_CROP:
        with_crop = _with_crop(
            replace(sweep, rates=sweep.rates[-2:], screened={}), chosen, sweep.runs(VIT, *READINGS)
        )
        sections, notes = [*with_crop.sections, *sections], [*notes, *with_crop.notes]
    return Layout("Study: does the curve help?", sections, [*notes, *sweep.cautions()])


def _with_crop(sweep: RateSweep[Variant], chosen: Variant, after: list[Training]) -> Layout:
    """Its runs are long, so `sweep` has only the two higher rates."""
    scale = sweep.scale
    title, changes = "Longer, with the padded crop", (LONGER[scale], *WITH_CROP[scale])
    arms = [
        arm._replace(switches=(*arm.switches, *changes))
        for arm in (VIT, chosen, chosen._replace(curve="zigzag"))
    ]
    vit, hilbert, zigzag = arms
    sections = [sweep.section(title, arms, after)]
    if sweep.allows(*arms):
        runs = {arm: sweep.at_best_rate(arm, seeds=3) for arm in arms}
        pairs = [(hilbert, vit), (zigzag, vit), (hilbert, zigzag)]
        sections.append(confirmation(title, runs, pairs, [*after, *sweep.runs(*arms)]))
    notes = [
        f"Runs with the padded crop have {' '.join(changes)}. The other longer runs have only {LONGER[scale]}.",
        *(f"With the padded crop: {caution}" for caution in sweep.cautions()),
    ]
    return Layout(title, sections, notes)


def _aggregator(sweep: RateSweep[Variant], chosen: Variant | None) -> Iterator[Section]:
    title, arms = "The aggregator", [VIT, *READINGS, *CONTROLS]
    if chosen is None:
        yield sweep.section(title, arms)
        return
    first, without_curve = READINGS[0], chosen._replace(curve="zigzag")
    yield sweep.section(title, [*arms, without_curve])
    pairs = [(chosen, VIT), (first, VIT), (chosen, first)]
    if sweep.allows(without_curve):
        pairs += [(without_curve, VIT), (chosen, without_curve)]
    runs = {arm: sweep.at_best_rate(arm, seeds=5) for arm in (VIT, *chain(*pairs))}
    yield confirmation(title, runs, pairs, sweep.runs(VIT, *READINGS, without_curve))
    if longer := LONGER.get(sweep.scale):
        runs = {arm: sweep.at_best_rate(arm, longer, seeds=3) for arm in (VIT, chosen)}
        yield confirmation(
            "Longer, with the short runs' recipe", runs, [(chosen, VIT)], sweep.runs(VIT, *READINGS)
        )


def _fpn_mlp(sweep: RateSweep[Variant]) -> Iterator[Section]:
    yield sweep.section("FPN-MLP", FPN_MLP)
    if sweep.allows(*FPN_MLP):
        zigzag, hilbert, *changed = FPN_MLP
        pairs = [(hilbert, zigzag), *((arm, base) for base in (hilbert, zigzag) for arm in changed)]
        runs = {arm: sweep.at_best_rate(arm, seeds=5) for arm in FPN_MLP}
        yield confirmation("FPN-MLP", runs, pairs, sweep.runs(*FPN_MLP))


def _windows(scale: str) -> Section:
    """Windows alone: on so few tokens, pooled keys would bring a window close to full attention."""
    switches = (f"model.window={WINDOWS[scale]}", "model.pool=0")
    arms = [Variant("ViT with windows", "vit", curve, switches) for curve in ("zigzag", "hilbert", "random")]
    zigzag, hilbert, random = arms
    runs = {arm: arm.training(scale, seeds=3, first_seed=FRESH_SEEDS) for arm in (VIT, *arms)}
    pairs = [(hilbert, zigzag), (hilbert, random), *((arm, VIT) for arm in arms)]
    return confirmation("Windows, from scratch", runs, pairs)
