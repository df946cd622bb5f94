from itertools import product

import pytest

from localformer.errors import UserError
from paper import curve_study, reported
from tests.support import REPO, table, tables


def cells(number):
    tables(f"table{number}")
    return {key[1:]: float(line["value"]) for key, line in table(f"results/paper/table{number}.csv").items()}


def test_table1_is_the_papers_in_all_42_cells():
    found = cells(1)
    theirs = {key: value for key, value in found.items() if key[0].endswith("paper's")}
    assert len(theirs) == 42
    assert {
        (row, limit): round(found[row.replace("paper's", "measured"), limit], 2) for row, limit in theirs
    } == theirs


def test_table2_has_the_exact_dilations():
    found, raster = cells(2), [2, 10, 50, 226, 962, 3970]
    hilbert = [1, 5 / 2, 29 / 8, 121 / 27, 225 / 43, 961 / 171]
    for curve, expected in {"zigzag": raster, "morton": raster, "hilbert": hilbert}.items():
        assert [found[f"{curve}, measured", f"n={n}"] for n in range(1, 7)] == pytest.approx(
            expected, abs=1e-5
        )


def test_in_table3_hilbert_and_morton_always_beat_zigzag(monkeypatch):
    """The largest images take most of the time, so only the pairs without them are computed again."""
    paper = reported.of_table(3)
    small = {
        "pairs": paper["pairs"][:3],
        "distances": {
            shape: {curve: values[:3] for curve, values in curves.items()}
            for shape, curves in paper["distances"].items()
        },
    }
    monkeypatch.setattr(reported, "of_table", lambda number: small)
    found = {key[1:]: float(line["value"]) for key, line in table(REPO / "results/paper/table3.csv").items()}
    computed = cells(3)
    assert computed == pytest.approx({key: found[key] for key in computed})
    cases = list(product(("circle", "square", "triangle"), {pair for _, pair in found}))
    assert len(cases) == 18
    for (shape, pair), curve in product(cases, ("hilbert", "morton")):
        assert found[f"{shape}, {curve}, measured", pair] < found[f"{shape}, zigzag, measured", pair]


def test_extra_curves_add_rows_and_change_no_other():
    plain, more = (curve_study.table1(extra).blocks[0].rows for extra in ((), ["column", "hilbert"]))
    assert list(dict.fromkeys(row[0] for row in plain)) == ["zigzag", "hilbert", "morton", "snake", "random"]
    assert more == [*plain, ["column", *plain[0][1:]]]  # zigzag's values, by symmetry
    dilations = {
        row[0]: row[2:] for row in curve_study.table2(["column"]).blocks[0].rows if row[1] == "measured"
    }
    assert dilations["column"] == dilations["zigzag"]


def test_table3_takes_extra_curves(monkeypatch):
    monkeypatch.setattr(
        curve_study, "dtw_distance", lambda first, second: float(first[: len(first) // 3].sum())
    )
    rows = {tuple(row[:3]): row[3:] for row in curve_study.table3(["spiral"]).blocks[0].rows}
    assert rows["circle", "spiral", "measured"] != rows["circle", "zigzag", "measured"]
    with pytest.raises(UserError, match="Did you mean spiral"):
        curve_study.table3(["spirl"])
