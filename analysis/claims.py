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

OURS: dict[str, dict[str, Any]] = {
    "matched": {"color": PALETTE[0], "marker": "o", "ms": 4, "label": "our nanos on CIFAR-10, well trained"},
    "small": {"color": "0.5", "marker": "o", "ms": 4, "mfc": "white", "label": "our nanos after 4 epochs"},
}
PAPERS: dict[str, Any] = {
    "color": PALETTE[1],
    "marker": "x",
    "ms": 5,
    "ls": "",
    "label": "the paper's single runs, on its own models and data",
}
COLUMNS = [
    "claim",
    "papers_least",
    "papers_greatest",
    *Gain._fields,
    "verdict",
    "papers_baselines",
    "includes_papers",
]


def papers_baselines(claim: Claim) -> str:
    return " to ".join(dict.fromkeys(str(end(claim.papers_baselines())) for end in (min, max)))


def csv_line(claim: Claim, ours: Gain | None) -> list[Any]:
    gains = claim.papers_gains()
    numbers = [round(number, 6) for number in ours] if ours else [None] * len(Gain._fields)
    includes = ours and ("yes" if any(ours.low95 <= gain <= ours.high95 for gain in gains) else "no")
    return [claim.text, min(gains), max(gains), *numbers, verdict(ours), papers_baselines(claim), includes]


def draw_claims(found: Findings, stem: Path) -> None:
    with figure(stem, size=(9, 3.5)) as page:
        axes, words = page.subplots(1, 2, width_ratios=(1.15, 1))
        axes.axvline(0, color="0.7", linewidth=0.8)
        words.text(0, -1, "Verdict", weight="bold", va="center")
        words.text(0.48, -1, "Baseline: ours; paper's", weight="bold", va="center")
        for place, (claim, ours) in enumerate(found.claims):
            gains = [*map(float, claim.papers_gains())]
            axes.plot(gains, [place] * len(gains), **PAPERS)
            if ours and claim.evidence:
                interval = [ours.low95, ours.value, ours.high95]
                axes.plot(interval, [place] * 3, markevery=[1], **OURS[claim.evidence.scale])
                words.text(0.48, place, f"{ours.baseline:.2f}; {papers_baselines(claim)}", va="center")
            words.text(0, place, verdict(ours), va="center")
        places = range(len(found.claims))
        axes.set_yticks(places, [claim.text for claim, _ in found.claims])
        axes.set(
            ylim=(len(places) - 0.5, -1.5),
            xlabel="gain in top-1 points, with our 95% interval. The claim is that it is above 0",
        )
        words.set(ylim=axes.get_ylim())
        words.set_axis_off()
        keys = [Line2D([], [], **style) for style in (*OURS.values(), PAPERS)]
        page.legend(handles=keys, loc="outside upper center", ncols=len(keys))


def draw_headline(found: Findings, stem: Path) -> None:
    with figure(stem, size=(8, 2.9)) as page:
        losses, scores, last_scores = page.subplots(1, 3)
        for colour, marker, (model, runs) in zip(PALETTE, "osD^", found.headline.items(), strict=False):
            for lines in runs:
                for axes, key in ((losses, "loss"), (scores, "top1")):
                    axes.plot(*zip(*series(lines, key), strict=True), color=colour, lw=0.6)
            last = [series(lines, "top1")[-1][1] for lines in runs]
            last_scores.plot(last, color=colour, marker=marker, ms=5, mfc="none", ls="", label=model)
            last_scores.set_xticks(range(len(last)))
        losses.set(xlabel="epoch", ylabel="training loss")
        scores.set(xlabel="epoch", ylabel="test top-1 (%)")
        last_scores.set(xlabel="seed", ylabel="test top-1 at the end (%)")
        page.legend(loc="outside upper center", ncols=2)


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
