from pathlib import Path

import pytest

from localformer.cli.settings import compose
from localformer.config.site import minutes
from tests.support import DIGITS, REPO, refusal, train

CLEAN = "partition: gpu\naccount: 0123\ntime: 12:00:00\nthrottle: 3\n"


def request(*more):
    slurm = compose("train_cls", ["launcher=slurm", *more]).slurm
    return slurm.partition, slurm.account, slurm.time, slurm.throttle, slurm.gpus


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", " \r\n").encode("utf-8-sig"),
        CLEAN.replace("partition", "Partition").encode("utf-16"),
    ],
)
def test_a_site_file_is_read_as_typed(content):
    Path("site.yaml").write_bytes(content)
    assert request() == ("gpu", "0123", "12:00:00", 3, 4)
    assert request("slurm.gpus=2", "slurm.partition=debug") == ("debug", "0123", "12:00:00", 3, 2)


def test_the_example_is_a_site_file(monkeypatch):
    monkeypatch.setenv("LOCALFORMER_SITE", str(REPO / "site.example.yaml"))
    assert request() == ("gpu", "my-lab", "24:00:00", 8, 4)


@pytest.mark.parametrize(
    ("name", "content", "fix"),
    [
        ("site.yaml", "partiton: gpu", "Did you mean partition"),
        ("site.yaml", "gpus: four", "site.yaml: gpus needs a whole number"),
        ("site.yaml", "time: 2h", "12:00:00"),
        ("site.yaml", "gpus: 1\ngpus: 2", "twice"),
        ("site.yaml", "partition=gpu", "key: value"),
        ("site.yaml", "sbatch:\n  mail-user: ${USER}", "Write the value out"),
        ("site.yaml", 'sbatch:\n  comment: "mine\\necho run"', "one line"),
        ("site.yaml", "partition: |\n  gpu\n", "one line"),
        ("site.yml", CLEAN, "Rename site.yml"),
    ],
)
def test_a_bad_site_file_is_named_with_the_fix(name, content, fix):
    Path(name).write_text(content)
    assert fix in refusal(train, "-m", "launcher=slurm", *DIGITS)


def test_times_are_read_as_sbatch_reads_them():
    times = {"90": 90, "90:30": 91, "2:00:00": 120, "1-2": 1560, "1-2:30": 1590, "1-0:0:1": 1441}
    assert {text: minutes(text) for text in times} == times
