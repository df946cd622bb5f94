from itertools import product

import pytest

from tests.support import command, table


def cells(number):
    command("tables", f"table{number}")
    return {key[1:]: float(line["value"]) for key, line in table(f"results/paper/table{number}.csv").items()}


def test_table1_is_the_papers_in_all_42_cells():
    found = cells(1)
    theirs = {key: value for key, value in found.items() if key[0].endswith("paper's")}
    assert len(theirs) == 42
    assert {
        (row, limit): round(found[row.replace("paper's", "ours"), limit], 2) for row, limit in theirs
    } == theirs


def test_table2_has_the_exact_dilations():
    found, raster = cells(2), [2, 10, 50, 226, 962, 3970]
    hilbert = [1, 5 / 2, 29 / 8, 121 / 27, 225 / 43, 961 / 171]
    for curve, expected in {"zigzag": raster, "morton": raster, "hilbert": hilbert}.items():
        assert [found[f"{curve}, measured", f"n={n}"] for n in range(1, 7)] == pytest.approx(
            expected, abs=1e-5
        )


def test_in_table3_hilbert_and_morton_always_beat_zigzag():
    found = cells(3)
    cases = list(product(("circle", "square", "triangle"), {pair for _, pair in found}))
    assert len(cases) == 18
    for (shape, pair), curve in product(cases, ("hilbert", "morton")):
        assert found[f"{shape}, {curve}, ours", pair] < found[f"{shape}, zigzag, ours", pair]
