"""The paper's claims of a gain beside our intervals, and the headline's learning curves, from the records."""

from pathlib import Path
from typing import Any

from matplotlib.lines import Line2D

from drawing.command import drawing, options
from localformer.files import claim_report
from localformer.plotting import PALETTE, figure
from localformer.runs.metrics import series
from localformer.text import write_csv
from paper.claims import Claim, Findings, Gain, findings, verdict

OURS: dict[str, Any] = {"color": PALETTE[0], "marker": "o", "ms": 4}
PAPERS: dict[str, Any] = {"color": PALETTE[1], "marker": "x", "ms": 5, "ls": ""}
COLUMNS = [
    "claim",
    "papers_least",
    "papers_greatest",
    *Gain._fields,
    "verdict",
    "papers_baselines",
    "includes_papers",
]


def csv_line(claim: Claim, ours: Gain | None) -> list[Any]:
    gains = claim.papers_gains()
    numbers = [round(number, 6) for number in ours] if ours else [None] * len(Gain._fields)
    baselines = " to ".join(dict.fromkeys(str(end(claim.papers_baselines())) for end in (min, max)))
    includes = ours and ("yes" if any(ours.low95 <= gain <= ours.high95 for gain in gains) else "no")
    return [claim.text, min(gains), max(gains), *numbers, verdict(ours), baselines, includes]


def draw_claims(found: Findings, stem: Path) -> None:
    with figure(stem, size=(8, 3.4)) as page:
        axes, verdicts = page.subplots(), []
        axes.axvline(0, color="0.7", linewidth=0.8)
        for place, (claim, ours) in enumerate(found.claims):
            gains = [*map(float, claim.papers_gains())]
            axes.plot(gains, [place] * len(gains), **PAPERS)
            if ours:
                axes.plot([ours.low95, ours.value, ours.high95], [place] * 3, markevery=[1], **OURS)
            verdicts.append(verdict(ours) + (f" ({ours.epochs} epochs)" if ours else ""))
        places = range(len(verdicts))
        axes.set_yticks(places, [claim.text for claim, _ in found.claims])
        axes.set(
            ylim=(len(places) - 0.5, -0.5), xlabel="gain in top-1 points. The claim is that it is above 0"
        )
        right = axes.secondary_yaxis("right")
        right.set_yticks(places, verdicts)
        right.tick_params(length=0)
        right.spines["right"].set_visible(False)
        keys = [
            Line2D([], [], label="ours: nano models on CIFAR-10, 95% interval", **OURS),
            Line2D([], [], label="the paper's: its own models and data, single runs", **PAPERS),
        ]
        page.legend(handles=keys, loc="outside upper center", ncols=2)


def draw_headline(found: Findings, stem: Path) -> None:
    with figure(stem, size=(7, 2.6)) as page:
        panels = page.subplots(1, 2)
        for axes, key, name in zip(
            panels, ("loss", "top1"), ("training loss", "test top-1 (%)"), strict=True
        ):
            for colour, (model, runs) in zip(PALETTE, found.headline.items(), strict=False):
                for number, lines in enumerate(runs):
                    label = None if number else model
                    axes.plot(*zip(*series(lines, key), strict=True), color=colour, lw=0.8, label=label)
            axes.set(xlabel="epoch", ylabel=name)
        panels[0].legend(title="one line for each seed")


def main() -> None:
    given = options(__doc__, "claims").parse_args()
    with (
        drawing(given) as stem,
        claim_report(headline := stem.with_name(f"{stem.name}-headline"), "figure", given.overwrite),
    ):
        found = findings()
        write_csv(stem.with_suffix(".csv"), COLUMNS, [csv_line(*each) for each in found.claims])
        draw_claims(found, stem)
        draw_headline(found, headline)
        print(f"Wrote {headline}.pdf {headline}.png")


if __name__ == "__main__":
    main()
