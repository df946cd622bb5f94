"""The manual's figures of speed, windows, resizing and segmentation are those of the records that it links."""

import re

from tests.support import REPO, result, rows

RESULTS = REPO / "results"


def page(name):
    return " ".join((REPO / "docs" / name).read_text().split())


def cells(record, row, under=""):
    """What follows the labels of the first row that starts so, below the heading `under`."""
    text = (RESULTS / f"benchmark-{record}.md").read_text().replace("\\", "").partition(f"## {under}")[2]
    return re.search(rf"^\| {re.escape(row)} \| (.*) \|$", text, re.M)[1].split(" | ")


def median(cell):
    return cell.split()[0]


def missing(name, phrases):
    return [phrase for phrase in phrases if phrase not in page(name)]


def test_speed():
    _, with_ema, averaging, ema = cells("ema", "1.02 | 128")
    ratios = [
        cells("cpu", "read, crop, flip, RandAugment, collate")[-1],
        cells("cpu", "those, then normalise, erase, mix")[-1],
        cells("cpu", "peer, 0 worker(s)")[-1],
        cells("cpu", "bare step")[-1],
        cells("cpu", "4")[-1],
        cells("shards", "up to a uint8 batch")[-1],
        ema,
    ]
    assert re.findall(r"\| ([\d.]+ \(.*?\)) \|", page("speed.md")) == ratios
    index = re.search(r"files: (\d+) MB, at its peak (\d+) MB", (RESULTS / "benchmark-cpu.md").read_text())
    phrases = [
        f"takes {median(averaging)} ms of {median(with_ema)}",
        "takes {} MB, and {} MB at its peak".format(*index.groups()),
        "shards takes {} and {} MB".format(*cells("shards", "1,281,167")[1:]),
    ]
    assert missing("speed.md", phrases) == []


def test_the_speed_of_curves():
    def ms(row, under="Sorting"):
        return median(cells("curves", row, under)[0])

    order, _, points = map(median, cells("curves", "hilbertsfc 0.5.1"))
    batches = [
        median(cells("curves", tensor)[-1])
        for tensor in (
            "[64, 14, 14, 192], dims=(1, 2)",
            "[64, 192, 14, 14], dims=(2, 3)",
            "[2, 8, 14, 14, 768], dims=(1, 2, 3)",
        )
    ]
    one, _, ratio = (float(median(cell)) for cell in cells("curves", "[1, 14, 14, 192], dims=(1, 2)"))
    phrases = [
        f"| {ms('hilbert', 'A 2048')} ms.",
        f"needs {order} |",
        f"| {ms('hilbert, integers of 10 bits')} to {ms('hilbert, real and uniform')} ms",
        f"`argsort` takes {ms('argsort of as many random int64 keys')}.",
        f"`hilbertsfc` takes {points} |",
        f"| {ms('hilbert, real and clustered')} and {ms('hilbert, real, in 8 clouds')} ms",
        f"| {min(batches)} to {max(batches)} times",
        f"takes {1000 * one:.0f} µs, which is {ratio:.0f} times",
    ]
    assert missing("curves.md", phrases) == []


FULL, POOLED, FIXED = "full attention", "hilbert, window=256, pool=16", "hilbert, window=256, keys=768"


def test_the_scores_of_windows():
    lines = re.findall(
        r"^\| (full|windows|tiles)[^|]* \| (\d.*\d.*) \|$", (REPO / "docs/large-images.md").read_text(), re.M
    )
    lines = [(arm, shown) for arm, line in lines if len(shown := f" {line} ".split("|")) == 8]
    assert len(lines) == 4
    for arm, shown in lines:
        for task, quoted in (("Aerial", shown[:4]), ("CamVid", shown[4:])):
            scale, *figures = map(str.strip, quoted)
            name = {"full": FULL, "windows": POOLED, "tiles": "tiles"}[arm]
            seconds, miou, gain, _ = cells("windows-cpu", f"{name} | {scale}", task)
            assert figures == [f"{float(seconds):.1f}", median(miou), "" if gain == "-" else gain]


def test_the_costs_of_windows():
    def a_pass(arm):
        _, speed, mib, cosine = cells("windows-cpu", arm, "1120x1120")
        return f"| {speed} | {median(cosine)} | {mib} |"

    def calls(arm):
        return cells("windows-cpu", arm, "Operator calls")[0]

    (_, _, full_mib), (_, speed, mib) = (
        cells("windows-cpu", arm, "A training step") for arm in (FULL, FIXED)
    )
    memory = int(mib.replace(",", "")) / int(full_mib.replace(",", ""))
    small, large = (float(cells("windows-cpu", f"{POOLED} | {count}")[0]) for count in ("25,600", "250,000"))
    phrases = [
        f"| full | 1 | 1 | {cells('windows-cpu', FULL, '1120x1120')[2]} | {calls(FULL)} |",
        f"Hilbert, `pool=16` {a_pass(POOLED)} {calls(POOLED)} |",
        f"Hilbert, `keys=768` {a_pass(FIXED)} {calls(FIXED)} |",
        f"zigzag, `pool=16` {a_pass('zigzag, window=256, pool=16')}",
        f"{float(median(speed)):.1f} times as fast, in {memory:.1f} times the memory",
        f"{small:.1f} s for 25,600 tokens, and {large:.1f} s for 250,000",
    ]
    assert missing("large-images.md", phrases) == []


def test_resizing():
    record = RESULTS / "vit_b_extrapolation"
    top1 = {
        "{size} {resize} {flatten}".format(**line): line["top1"]
        for line in rows(record / "extrapolation.csv")
    }
    gaps = {}
    for line in rows(record / "comparisons.csv"):
        gap, low, high = (float(line[key]) for key in ("top1", "low95", "high95"))
        gaps[line["cell"], line["minus"]] = gap, low, high
        gaps[line["minus"], line["cell"]] = -gap, -high, -low

    def row(cell):
        return "| {} | {:+.1f} [{:+.1f}, {:+.1f}] |".format(top1[cell], *gaps[cell, "384 grid hilbert"])

    phrases = [
        f"| 224 | {row('224 grid hilbert')}",
        f"`grid` | {top1['384 grid hilbert']} |",
        *(f"{curve} {row(f'384 sequence {curve}')}" for curve in ("hilbert", "morton", "zigzag")),
        "by {:.1f} points [{:.1f}, {:.1f}]".format(*gaps["384 sequence hilbert", "384 sequence zigzag"]),
    ]
    assert missing("pretrained.md", phrases) == []


def test_segmentation():
    localformer, vit = map(result, sorted(RESULTS.glob("records/seg_folder/*")))
    aerial = result(RESULTS / "aerial")
    phrases = [
        f"scores {localformer['miou']:.1f} mIoU and the ViT {vit['miou']:.1f}",
        f"about {(localformer['wall_seconds'] + vit['wall_seconds']) / 120:.0f} minutes",
        f"scores {aerial['miou']:.1f} mIoU on {aerial['num_images']} images",
    ]
    assert missing("segmentation.md", phrases) == []
