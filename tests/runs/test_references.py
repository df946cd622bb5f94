from pathlib import Path

import pytest

from localformer.errors import UserError
from localformer.reports.plots import read_reference

SUMMARY = "epoch,train_loss,eval_top1\n0,6.5,1.25\n1,5.5,10\n"


@pytest.mark.parametrize(("separator", "point"), [(",", "."), (";", "."), (";", ","), ("\t", ",")])
def test_timms_summary_is_read_as_a_spreadsheet_saves_it(separator, point):
    Path("summary.csv").write_text(SUMMARY.replace(",", separator).replace(".", point))
    assert read_reference(Path("summary.csv")).series == {"loss": {1: 6.5, 2: 5.5}, "top1": {1: 1.25, 2: 10}}


def test_a_score_whose_point_a_spreadsheet_dropped_is_refused():
    Path("summary.csv").write_text(SUMMARY.replace("1.25", "125"))
    with pytest.raises(UserError, match="not from 0 to 100"):
        read_reference(Path("summary.csv"))
