"""The paper's claims of a gain, each with our best evidence: two rows of a table."""

from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast

from localformer.cli.settings import composing
from localformer.errors import UserError
from localformer.reports.cells import difference_cell, mean_cell
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import Line, read_metrics
from paper import matched, reported
from paper.classification import table7, table8
from paper.extrapolation import table6
from paper.filling import values_by_seed
from paper.layout import Arm, Score, Section
from paper.plan import Planner, lineage
from paper.records import read_record, record_folder
from paper.results import Seeds


class Evidence(NamedTuple):
    section: str
    rows: tuple[str, str]  # this, minus this
    column: str = "Top-1"
    scale: str = "small"

    def scores(self, sections: Mapping[str, list[Section]]) -> list[Score]:
        """Tables 7 and 8 share a title, but no row."""
        found = {
            row.name: score
            for section in sections[self.scale]
            if section.title == self.section
            for row in section.rows
            for column, score in zip(section.columns, row.scores, strict=True)
            if score and column == self.column
        }
        return [found[name] for name in self.rows]


class Claim(NamedTuple):
    text: str
    experiments: list[tuple[str, str]]  # the paper's rows: this, minus this
    evidence: Evidence | None
    key: str = "top1"

    def papers_baselines(self) -> list[Decimal]:
        return [Decimal(reported.of_experiment(second)[self.key]) for _, second in self.experiments]

    def papers_gains(self) -> list[Decimal]:
        return [
            Decimal(reported.of_experiment(first)[self.key])
            - Decimal(reported.of_experiment(second)[self.key])
            for first, second in self.experiments
        ]


def _over_vits(*sizes: str) -> list[tuple[str, str]]:
    return [(f"localformer_{size}", f"vit_{size}") for size in sizes]


def _over_zigzag(*names: str) -> list[tuple[str, str]]:
    return [(f"{name}_hilbert", name) for name in names]


def _along_curves(model: str, section: str = "CIFAR-10", scale: str = "small") -> Evidence:
    return Evidence(section, (f"{model}-nano, hilbert", f"{model}-nano, zigzag"), scale=scale)


def _over_matched_vit(curve: str) -> Evidence:
    return Evidence("CIFAR-10", (f"Localformer-nano, {curve}", "ViT-nano, zigzag"), scale="matched")


def _in_table6(column: str) -> Evidence:
    rows = ("Localformer-nano, sequence, hilbert", "ViT-nano, sequence, zigzag")
    return Evidence(_RESIZED, rows, column)


_RESIZED = "CIFAR-10, top-1 of ViT-nano and Localformer-nano"
CLAIMS = (
    Claim("A Localformer beats a ViT on CIFAR-10", _over_vits("t2"), _over_matched_vit("hilbert")),
    Claim("The aggregator alone helps", [("localformer_t2_zigzag", "vit_t2")], _over_matched_vit("zigzag")),
    Claim(
        "Hilbert order helps the aggregator",
        [("localformer_t2", "localformer_t2_zigzag")],
        _along_curves("Localformer", scale="matched"),
    ),
    Claim("Hilbert order helps FPN-MLP", _over_zigzag("fpn_mlp"), _along_curves("FPN-MLP", scale="matched")),
    Claim(
        "Hilbert order helps a ViT on runs of pixels",
        _over_zigzag("vit_t2"),
        _along_curves("ViT", "CIFAR-10, tokens are runs", scale="matched"),
    ),
    Claim("Hilbert order helps a ViT on patches", _over_zigzag("vit_t2"), _along_curves("ViT")),
    Claim("Hilbert order helps a Mixer", _over_zigzag("mixer_b4", "mixer_b8"), _along_curves("Mixer")),
    Claim("Hilbert order helps Swin", _over_zigzag("swin_s3_t"), _along_curves("Swin")),
    Claim(
        "A Localformer copes better with larger images",
        _over_vits("s14_336", "b16_384"),
        _in_table6("Untuned at 48"),
        "untuned_top1",
    ),
    Claim(
        "It stays ahead after fine-tuning on them",
        _over_vits("s14_336", "b16_384"),
        _in_table6("Tuned at 48"),
    ),
    Claim("A Localformer beats a ViT on ImageNet", _over_vits("t16", "s14", "b16_token", "b16", "l14"), None),
)


class Gain(NamedTuple):
    """Ours, in top-1 points, with its 95% interval over n paired seeds."""

    value: float
    low95: float
    high95: float
    n: int
    epochs: int  # of training from scratch
    baseline: float  # the mean score of the row that is subtracted


class Findings(NamedTuple):
    claims: list[tuple[Claim, Gain | None]]
    headline: dict[str, list[list[Line]]]  # each model's metrics, for each seed


def verdict(ours: Gain | None) -> str:
    if ours is None:
        return "not tested"
    if ours.low95 <= 0 <= ours.high95:
        return "no effect detected"
    return "holds at small scale" if ours.low95 > 0 else "reversed at small scale"


def findings() -> Findings:
    """From the project's records alone. No run of the user's can change them."""
    with TemporaryDirectory() as no_runs, composing("train_cls"):
        plan = Planner(lambda _: [], Path(no_runs))
        layouts = {
            "small": [table6("small"), table7("small"), table8("small")],
            "matched": [matched.table7(), matched.table8()],
        }
        sections = {
            scale: [section for table in tables for section in table.sections]
            for scale, tables in layouts.items()
        }
        claims = [
            (claim, claim.evidence and _gain(claim.evidence.scores(sections), plan)) for claim in CLAIMS
        ]
        headline = sections["matched"][0].rows
        return Findings(claims, {row.name: _metrics(cast(Score, row.scores[0]), plan) for row in headline})


def _gain(scores: list[Score], plan: Planner) -> Gain:
    results: dict[Arm, Seeds] = {score.arm: {} for score in scores}
    for arm, by_seed in results.items():
        for seed in plan.seeds(arm):
            config = plan.job(arm, seed).config
            if (record := read_record(config)) is None:
                raise UserError(f"results/records lacks this run, which a claim rests on: {config.command}")
            by_seed[seed] = record
    first, second = (values_by_seed(score, results[score.arm]) for score in scores)
    gain: Any = difference_cell(first, second)
    baseline: Any = mean_cell(second)
    epochs = plan.own_settings(lineage(scores[0].arm)[0]).train.epochs
    return Gain(gain.value, gain.low95, gain.high95, gain.n, epochs, baseline.value)


def _metrics(score: Score, plan: Planner) -> list[list[Line]]:
    folders = [record_folder(plan.job(score.arm, seed).config) for seed in plan.seeds(score.arm)]
    return [read_metrics(RunFolder(folder).metrics) for folder in folders]
