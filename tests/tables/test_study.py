"""The small-scale study: its tables and claims come from the records, and the docs quote them."""

import re
import statistics
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

from localformer.cli.settings import compose
from paper.claims import Gain, verdict
from tests.support import REPO, metrics, rows, script, table, tables

INTERVAL = r"[+-]\d+\.\d\d \[[+-]\d+\.\d\d, [+-]\d+\.\d\d\]"
NUMBER = r"[+-]?\b\d+\.\d\d\b"
TABLES = ["table4", "table6", "table7", "table8"]
MATCHED = ["table7", "table8"]
RECORDS = REPO / "results/records/cifar10_folder"


def printed(name, *options):
    tables(name, "--scale=small", *options)
    return Path(f"results/small/{name}.md").read_text()


def page(name):
    return (REPO / name).read_text()


def quotes(text, line):
    """Whether the text's numbers are a CSV line's value and interval, to two places. A tie may round either way."""
    recorded = [float(line[key]) for key in ("value", "low95", "high95") if line[key]]
    return [*map(float, re.findall(NUMBER, text))] == pytest.approx(recorded, abs=0.005001)


@pytest.fixture(scope="module")
def claims(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("claims")):
        script("analysis/claims.py")
    return folder / "results/figures/claims.csv"


@pytest.mark.parametrize("name", TABLES)
def test_the_records_give_the_committed_table_with_every_seed_of_the_default_model(name):
    text = printed(name)
    assert "not run" not in text
    assert text == page(f"results/small/{name}.md")
    ours = [line for line in rows(f"results/small/{name}.csv") if line["n"]]
    assert ours
    for line in ours:
        side_question = re.search("Mixer|Swin|tokens are runs|Tuned", " ".join(line.values()))
        assert line["n"] == ("3" if side_question else "5"), line


@pytest.mark.parametrize("name", MATCHED)
def test_the_records_give_the_whole_matched_table(name):
    tables(name, "--scale=matched")
    text = Path(f"results/matched/{name}.md").read_text()
    assert text == page(f"results/matched/{name}.md")
    assert "not run" not in text and "other code" not in text


def test_the_records_give_the_committed_study_and_the_recommended_reading():
    text = printed("study")
    assert "To fill the missing cells" not in text
    assert text == page("results/small/study.md")
    assert "chose the interpretation 'identity start'" in text
    assert compose("train_cls", ["experiment=localformer_b16"]).model.identity_start


def test_the_records_give_the_committed_benchmark_of_orders_and_its_page_quotes_it():
    assert printed("orders") == page("results/small/orders.md")
    assert Path("results/small/orders.png").stat().st_size
    found, quoted = table("results/small/orders.csv"), re.findall(INTERVAL, page("docs/orders.md"))
    assert "To fill the missing cells" not in page("results/small/orders.md")
    mixers = ["Scan, at lr 8e-3", "Plain scan, at lr 2e-3", "Convolution, at lr 4e-3", "Windows, at lr 2e-3"]
    scan, plain, kernel1 = *mixers[:2], "Plain scan with a kernel of 1"
    others = ("hilbert", "shuffle")
    cells = [
        ("Scan against plain scan", "Scan, zigzag, Plain scan, zigzag", 32),
        (scan, "hilbert, zigzag", 32),
        *(("Scan against no scan", f"Scan, {order}, No scan, none", 32) for order in ("zigzag", "hilbert")),
        *((mixer, f"{order}, zigzag", 32) for mixer in mixers[:2] for order in ("zigzag+column", *others)),
        *((mixer, f"{order}, zigzag", 32) for mixer in mixers[2:] for order in others),
        *((mixer, "hilbert, zigzag", 64) for mixer in mixers),
        (scan, "zigzag+column, zigzag", 64),
        (plain, "hilbert+hilbert_transposed, zigzag+column", 32),
        *((plain, f"{order}, zigzag", 32) for order in ("snake", "shuffled_rows")),
        *((f"{kernel1}, at lr 2e-3", f"{order}, zigzag", 32) for order in others),
        (f"{kernel1} against plain scan", f"{kernel1}, zigzag, Plain scan, zigzag", 32),
        ("Plain scan for 12 epochs, at lr 2e-3", "hilbert, zigzag", 32),
    ]
    for text, (block, pair, side) in zip(quoted, cells, strict=True):
        assert quotes(text, found[f"{block}: differences", pair, f"At {side}"])
    along_rows = re.findall(r"^\| ([a-z ]+) \| (\de-3) \| ([\d.]+) \|", page("docs/orders.md"), re.M)
    for block, (mixer, lr, top1) in zip(mixers, along_rows, strict=True):
        assert block == f"{mixer.capitalize()}, at lr {lr}"
        assert quotes(top1, found[block, "zigzag", "At 32"])


def test_the_records_give_the_committed_gap_by_epoch():
    script("analysis/scans.py")
    assert Path("results/figures/scans-gap.csv").read_text() == page("results/figures/scans-gap.csv")


def test_the_page_of_orders_quotes_how_well_each_measure_ranks_them():
    orders, text = rows(REPO / "results/figures/scans.csv"), page("docs/orders.md")
    top1, straightness, degrid = (
        [float(line[key]) for line in orders] for key in ("top1", "straightness", "degrid")
    )
    assert f"with top-1 is {spearmanr(straightness, top1).statistic:+.2f}," in text
    assert f"[DeGrid](curves.md#locality) is {spearmanr(degrid, top1).statistic:+.2f}." in text
    assert f"only {len(orders)} orders" in text


def test_the_records_give_the_committed_claims(claims):
    assert claims.read_text() == page("results/figures/claims.csv")
    assert all((claims.parent / name).stat().st_size for name in ("claims.png", "claims-headline.png"))


def test_the_verdicts_table_is_that_of_the_claims(claims):
    lines = re.findall(
        r"^\| \[(.*?)\].*? \| (.*?) ?\| (.*?) ?\|.*\| (.*) \|$", page("docs/verdicts.md"), re.M
    )
    shown = {text: cells for text, *cells in lines}
    assert len(rows(claims)) == len(shown) - 2  # the mathematics and the representations are no gains
    for claim in rows(claims):
        ends = dict.fromkeys(f"{float(claim[key]):+.2f}" for key in ("papers_least", "papers_greatest"))
        papers, ours, judged = shown[claim["claim"]]
        assert (papers, judged) == (" to ".join(ends), claim["verdict"])
        assert quotes(ours, claim), ours
        assert ours.partition("], ")[2].removesuffix(" epochs") == claim["epochs"]


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.1, 2, "holds"),
        (-2, -0.1, "reversed"),
        (-1, 1, "no effect"),
        (0, 1, "no effect"),
    ],
)
def test_a_verdict_follows_from_its_interval(low, high, expected):
    assert verdict(Gain((low + high) / 2, low, high, n=3, epochs=4, baseline=50)).startswith(expected)


def test_the_readme_gives_the_headline_and_says_whether_the_curve_helps(claims):
    found = {line["claim"]: line for line in rows(claims)}
    aggregator, curve = found["The aggregator alone helps"], found["Hilbert order helps the aggregator"]
    findings = page("README.md").partition("## What we found")[2].partition("##")[0]
    lines = (aggregator, curve, found["Hilbert order helps FPN-MLP"])
    for text, line in zip(re.findall(INTERVAL, findings), lines, strict=True):
        assert quotes(text, line)
    assert f"{aggregator['n']} seeds" in findings
    assert (
        f"scores {float(aggregator['baseline']):.2f} and the paper's {aggregator['papers_baselines']}"
        in findings
    )
    assert f"the paper reports +{curve['papers_least']}" in findings


def test_the_readmes_other_figures_are_those_of_the_records():
    readme = page("README.md")
    timed = re.findall(r"^(?:full attention|hilbert,).*", readme, re.M)
    assert len(timed) == 2
    for line in timed:
        assert " | ".join(re.split(r"\s{2,}", line)) in re.sub(
            " +", " ", page("results/benchmarks/benchmark-windows-cpu.md")
        )


def last_epochs_loss(run):
    return statistics.fmean(line["loss"] for line in metrics(run) if "loss" in line and line["epoch"] > 29)


def representations():
    """The correlations of the two models' token maps, and their mean CKAs."""
    maps, apart = np.load(REPO / "results/small/figures/figure1.npz"), ~np.eye(64, dtype=bool)
    for shown in ("in its zigzag order", "control: displayed in hilbert order"):
        correlations = [
            np.corrcoef(
                maps[f"vit_nano (zigzag) | {shown} | {layer}"][apart],
                maps[f"localformer_nano (hilbert) | in its hilbert order | {layer}"][apart],
            )[0, 1]
            for layer in ("patch_embed", "blocks.0", "blocks.1", "blocks.3")
        ]
        yield f"{min(correlations):.2f} to {max(correlations):.2f}"
    pairs = [line for line in rows(REPO / "results/small/figures/figure8.csv") if "blocks" in line["layer"]]
    for is_other in (
        lambda line: "resnet" in line["other_model"],
        lambda line: (
            line["other_model"] == line["model"]
            and line["other_layer"].startswith("blocks")
            and line["other_layer"] != line["layer"]
        ),
    ):
        own, vits = (
            statistics.fmean(float(line["cka"]) for line in pairs if name in line["model"] and is_other(line))
            for name in ("localformer", "vit_nano")
        )
        yield f"{own:.2f}, and {vits:.2f} for the ViT"


def test_every_figure_of_the_verdicts_and_diagnostics_is_from_the_records(claims):
    flip_only = sorted(RECORDS.glob("*-32958e6d-seed12")) + sorted(RECORDS.glob("*-90290e6b-seed12"))
    phrases = [*representations(), " against ".join(f"{last_epochs_loss(run):.2f}" for run in flip_only)]
    # The tests above check these against the records.
    shown = "".join(page(f"results/small/{name}.md") for name in (*TABLES, "study"))
    shown += "".join(page(f"results/matched/{name}.md") for name in MATCHED)
    shown = (shown + printed("study", f"--runs={REPO / 'results/repeats'}")).replace("\\", "")
    papers = {f"{float(line[k]):+.2f}" for line in rows(claims) for k in ("papers_least", "papers_greatest")}
    text = page("docs/verdicts.md") + page("docs/diagnostics.md").partition("## Our interpretations")[0]
    for phrase in phrases:
        assert phrase in text
        text = text.replace(phrase, "")
    assert set(re.findall(INTERVAL, text)) <= set(re.findall(INTERVAL, shown))
    assert set(re.findall(NUMBER, re.sub(INTERVAL, "", text))) <= set(re.findall(NUMBER, shown)) | papers
