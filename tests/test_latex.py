"""Each kind of table is one LaTeX table, which compiles in a two-column article and fits its page."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import REPO, command, need, refusal, result, table, tables, write_result

PAGE = r"\documentclass[twocolumn]{article}\begin{document}\input{table}\end{document}"
NAME = r"50% of $x_1^2$ & {\input{a}} #3"


def compiled(path):
    """The text of the page."""
    need(shutil.which("pdflatex") and shutil.which("pdftotext"), "needs pdflatex and pdftotext")
    source = Path(path).read_text()
    for part in (r"\begin{table", r"\begin{tabular}", r"\caption{", r"\label{tab:"):
        assert source.count(part) == 1
    Path("table.tex").write_text(source)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-jobname=page", PAGE], input=b"", capture_output=True
    )
    assert done.returncode == 0, done.stdout
    assert not re.search(rb"Overfull \\hbox|Float too large", done.stdout), done.stdout
    return " ".join(subprocess.check_output(["pdftotext", "-layout", "page.pdf", "-"], text=True).split())


@pytest.mark.parametrize(
    "path", sorted(REPO.glob("results/*/*.tex")), ids=lambda path: "/".join(path.parts[-2:])
)
def test_a_committed_table_compiles(path):
    assert not re.search(r"\bnull\b(?! control)|\bOurs\b|\w\.name\b", compiled(path))


def add(trained, score, seed, curve, lr=0.01, holdout=0.0, **model):
    content = result(trained) | {"top1": score}
    config = content["config"]
    config |= {"seed": seed, "flatten": {"name": curve}, "model": config["model"] | model}
    config["optimizer"]["lr"], config["dataset"]["holdout"] = lr, holdout
    write_result(f"runs/{len(list(Path().glob('runs/*')))}", content)


def test_a_comparison_has_readable_rows_and_the_users_names_stay_text(trained, capsys):
    for seed in range(3):
        add(trained, 80 + seed, seed, "hilbert")
        add(trained, 70 + 3 * seed, seed, "hilbert", ablation="no_norm")
        add(trained, 75 + 2 * seed, seed, "zigzag", ablation="no_norm")
    command("compare", "runs", "--baseline=hilbert,null", "--names", f"no_norm={NAME}", "snake=unused")
    assert "no row of comparison has snake" in capsys.readouterr().err
    page = compiled("runs/comparison.tex")
    for part in (
        "runs of Localformer-nano",
        "360 test images of digits",
        "n seeds (0, 1, 2)",
        "95% t interval",
        "Order Ablation Top-1",
    ):
        assert part in page
    assert "Hilbert none 81.00" in page and "Hilbert 50% of $x" in page and r"\input{a}} #3" in page
    assert "images/s" not in page.lower()
    assert ("digits", "hilbert, no_norm", "images/s") in table("runs/comparison.csv")
    assert "zigzag=Row by row" in refusal(command, "compare", "runs", "--names", "Rows")


def test_a_selection_shows_its_sweep_and_then_its_confirmation(trained):
    for curve, lr, score in (
        ("zigzag", 0.1, 80),
        ("zigzag", 0.2, 70),
        ("snake", 0.1, 60),
        ("snake", 0.2, 75),
    ):
        add(trained, score, 0, curve, lr, holdout=0.2)
    command("compare", "runs", "--select=optimizer.lr")
    assert "snake 0.2 75.00 yes" in compiled("runs/selection.tex")
    for seed in (10, 11):
        add(trained, 80 + seed, seed, "zigzag", 0.1)
        add(trained, 60 + 2 * seed, seed, "snake", 0.2)
    command("compare", "runs", "--select=optimizer.lr")
    page = compiled("runs/selection.tex")
    assert "snake 0.2 81.00" in page and "learning rate from 0.1, 0.2" in page and "75.00" not in page


def test_settings_that_change_results_get_files_of_their_own():
    for args in ("", "train.workers=0", "model.kernel=1", "model.kernel=5", "train.epochs=1 model.kernel=1"):
        tables("table7", "--scale=smoke", f"--args={args}", "--names=zigzag='Row by row'")
    tables("table7", "--scale=smoke", "--args=model.kernel=1 train.epochs=1")
    names = sorted(re.sub(r"-[0-9a-f]{6}$", "", path.stem) for path in Path("results/smoke").glob("*.tex"))
    assert names == ["table7", "table7-kernel_1", "table7-kernel_1-epochs_1", "table7-kernel_5"]
    assert "ViT-nano Row by row" in compiled("results/smoke/table7.tex")
