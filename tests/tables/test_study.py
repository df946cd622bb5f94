"""The small-scale study: its tables print from the records, and the docs quote those tables."""

import re
from pathlib import Path

import pytest

from tests.support import REPO, command, rows

INTERVAL = r"[+-]\d+\.\d\d \[[+-]\d+\.\d\d, [+-]\d+\.\d\d\]"


def printed(name):
    command("tables", name, "--scale=small", "--seeds=0 1 2")
    return Path(f"results/small/{name}.md").read_text().replace("\\", "")


@pytest.mark.parametrize("name", ["table4", "table6", "table7", "table8"])
def test_the_records_fill_a_table(name):
    printed(name)
    cells = [line for line in rows(f"results/small/{name}.csv") if line["column"] != "Tuned at 48"]
    assert cells
    assert [line for line in cells if line["value"] == "not run"] == []


def test_the_docs_quote_the_tables_intervals():
    computed = set(re.findall(INTERVAL, "".join(printed(f"table{number}") for number in (6, 7, 8))))
    for page in ("README.md", "docs/verdicts.md"):
        quoted = set(re.findall(INTERVAL, (REPO / page).read_text()))
        assert quoted
        assert quoted <= computed


def test_a_verdict_follows_from_its_interval():
    judged = re.findall(r"\[(\S+), (\S+)\] \| ([a-z ]+) \|", (REPO / "docs/verdicts.md").read_text())
    assert judged
    for low, high, verdict in judged:
        side = (float(low) > 0) - (float(high) < 0)
        assert verdict == {1: "holds at small scale", 0: "no effect detected", -1: "contradicted"}[side]
