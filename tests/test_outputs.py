"""Which files are a command's own, whatever happened to them in between."""

import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from localformer.errors import UserError
from localformer.files import Output, claim_file, claim_folder
from tests.support import REPO, refusal, tables

OUT = Path("out")


def test_a_copied_folder_is_still_the_commands_own_and_no_other_commands():
    claim_folder(OUT, "first").write_text(OUT / "a/b.txt", "ours")
    copy = Path(shutil.copytree(OUT, "copy", copy_function=shutil.copy))
    with pytest.raises(UserError, match="copy holds files that are not from second"):
        claim_folder(copy, "second")
    claim_folder(copy, "first").clear()
    assert [path.name for path in copy.iterdir()] == [".first"]


def test_a_write_that_is_interrupted_leaves_the_earlier_file_the_commands_own():
    claim_file(OUT, "command").write_text(OUT, "old")
    with mock.patch.object(Path, "replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        claim_file(OUT, "command").write_text(OUT, "newer")
    assert OUT.read_text() == "old"
    record = Path(".out.command")
    record.write_bytes(record.read_bytes()[:-9])
    claim_file(OUT, "command").write_text(OUT, "newest")
    assert claim_file(OUT, "command").owns(OUT)


def test_a_file_that_appears_during_the_work_is_not_replaced():
    output = claim_file(OUT, "command")
    OUT.write_text("mine")
    with pytest.raises(UserError, match="overwrite=true"):
        output.write_text(OUT, "ours")
    assert OUT.read_text() == "mine"


def test_overwrite_deletes_no_file_of_the_users():
    output = claim_folder(OUT, "command")
    for name in ("edited", "kept"):
        output.write_text(OUT / name, "ours")
    for name in ("edited", "added"):
        (OUT / name).write_text("the user's")
    claim_folder(OUT, "command", overwrite=True).clear()
    assert {path.name for path in OUT.glob("[!.]*")} == {"edited", "added"}


def test_every_committed_table_and_figure_is_its_commands_own():
    """Or the first `make` in a fresh clone would be refused."""
    for folder in (REPO / "results" / name for name in ("paper", "small", "small/figures", "figures")):
        records = [Output(record, "", False) for record in folder.glob(".*")]
        tracked = subprocess.check_output(["git", "ls-files", ":(glob)[!.]*"], cwd=folder, text=True).split()
        assert tracked
        assert [name for name in tracked if not any(each.owns(folder / name) for each in records)] == []


def test_a_committed_table_is_written_again_unchanged_and_an_edit_to_it_is_kept():
    def files():
        return {path.name: path.read_bytes() for path in Path("results/paper").iterdir()}

    shutil.copytree(REPO / "results/paper", "results/paper", copy_function=shutil.copy)
    before = files()
    tables("table1", "table2")
    assert files() == before
    Path("results/paper/table2.tex").write_text("my caption")
    assert "table2.tex is not from tables" in refusal(tables, "table2")
