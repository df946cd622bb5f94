"""A run knows the code that trained it."""

import json
import re
import shlex
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import localformer
from localformer.cli.settings import compose
from localformer.config.families import PRESETS
from localformer.provenance import source
from localformer.provenance.source import Snapshot, digest_of_code
from tests.support import (
    DIGITS,
    REPO,
    TINY,
    command,
    refusal,
    result,
    started,
    stop_at,
    table,
    tables,
    train,
    wait_until,
    written,
)

IDEAS = """
from timm.models import register_model
from torch import nn

from parts import layers


class Reader(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, 8, 4, 4), nn.Linear(8, num_classes)
        self.drop = layers.dropout()

    def forward(self, images):
        return self.head(self.drop(self.embed(images).flatten(2).mT.mean(1)))


@register_model
def reader(num_classes, **unused):
    return Reader(num_classes)
"""
LAYERS = "from torch import nn\ndef dropout():\n    return nn.Dropout(0.1)\n"
READER = ("imports=[ideas]", "model=timm", "model.name=reader", "dataset=digits", "train.max_steps=3")
RUN = (*DIGITS, *TINY, "train.max_steps=3")
SMOKE = ("--scale=smoke", f"--args=train.max_steps=1 {' '.join(TINY)}")
pytestmark = pytest.mark.filterwarnings("ignore:Overwriting")


@pytest.fixture
def ideas(own_imports):
    """A user's model, which imports another of their modules."""
    Path("parts").mkdir()
    Path("parts/layers.py").write_text(LAYERS)
    Path("ideas.py").write_text(IDEAS)
    yield
    for name in ("ideas", "parts", "parts.layers"):
        sys.modules.pop(name, None)


@pytest.fixture
def edit(monkeypatch):
    """Appends to a file in a copy of the package, which the commands take for their own source."""
    shutil.copytree(source.PACKAGE, "package", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(source, "PACKAGE", Path("package").resolve())

    def append(name, text="EDITED = 1"):
        with (source.PACKAGE / name).open("a") as file:
            file.write(f"\n{text}\n")

    return append


def accept(message, *more):
    [line] = set(re.findall(r"localformer-accept .*", message))
    command("accept", *shlex.split(line)[1:], *more)


def counts():
    command("compare", "runs")
    return sorted(
        line["n"] for (*_, column), line in table("runs/comparison.csv").items() if column == "top-1"
    )


def digest(text):
    return {"file.py": source._file_digest(text.encode(), "file.py")}


def test_comments_docstrings_and_formatting_do_not_count():
    plain = "def f(a, b):\n    return {'x': (a + b) * 2, 'y': f'{a:>{b}}'}\n"
    dressed = '"""Doc."""\r\n\r\ndef f(\r\n\ta,  # é\r\n\tb,\r\n):\r\n\t"""Doc."""\r\n'
    dressed += '\treturn {"x": ((a+b)*2), "y": f"{a:>{b}}",}'
    # Under any release of Python.
    assert digest(plain) == digest(f"\ufeff{dressed}") == {"file.py": "e9bae4451b75"}
    for old, new in (
        ("(a + b) * 2", "a + b * 2"),
        ("2", "2.0"),
        ("2", "'2'"),
        ("a, b", "b, a"),
        (":>", ":<"),
    ):
        assert digest(plain.replace(old, new)) != digest(plain)


def test_only_files_that_can_affect_the_run_count(edit):
    def today():
        return digest_of_code(Snapshot().source(compose("train_cls", RUN)).code)

    before = today()
    for name in ("reports/sheet.py", "training/progress.py", "models/mixer.py", "segmentation/task.py"):
        edit(name)
    edit("training/loop copy.py", "not Python at all")
    edit("training/loop.py", "# a comment")
    assert today() == before
    for name in ("models/localformer.py", "classification/task.py", "data/loader.py", "my_loss.py"):
        edit(name)
        assert today() != before, name
        before = today()


@pytest.mark.parametrize("words", [RUN, READER, (*READER[3:], "model=timm", "model.name=test_resnet")])
def test_a_new_family_and_a_new_size_never_block_a_resume(words, ideas, edit, monkeypatch):
    stop_at(1, *words, "run_dir=run")
    edit("config/families/hyena.py", "PRESETS = []")
    edit("models/hyena.py", "class Hyena: pass")
    edit("models/__init__.py", "from localformer.models import hyena")
    edit("config/families/__init__.py", "from localformer.config.families import hyena")
    edit("config/schema.py", "class ModelConfig:\n    filters: int | None = None")
    sizes = source.PACKAGE / "config/families/localformer.py"
    sizes.write_text(sizes.read_text().replace('    "t2": {', '    "pico": {"embed_dim": 8},\n    "t2": {'))
    monkeypatch.setitem(PRESETS, "vit_pico", replace(PRESETS["vit_nano"], name="vit_pico"))
    train(*words, "run_dir=run")
    assert result("run")["step"] == 3


def test_a_change_to_a_runs_own_size_counts(monkeypatch):
    stop_at(1, *RUN)
    preset = PRESETS["localformer_nano"]
    monkeypatch.setitem(PRESETS, preset.name, replace(preset, arguments=preset.arguments | {"num_heads": 4}))
    assert "families/localformer.py: localformer_nano" in refusal(train, *RUN)


def test_an_edit_to_a_module_that_the_model_imports_is_other_code(ideas, capsys):
    train(*READER)
    stop_at(1, *READER, "seed=1")
    first, stopped = sorted(Path("runs/digits").iterdir())
    Path("ideas.py").write_text(f"# A comment.\n{IDEAS}")
    train(*READER)
    assert "already done" in capsys.readouterr().out

    Path("parts/layers.py").write_text(LAYERS.replace("0.1", "0.9"))
    before = {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    train(*READER)
    assert "made by earlier code. What differs: parts/layers.py: dropout." in capsys.readouterr().out
    message = refusal(train, *READER, "seed=1")
    assert "(parts/layers.py: dropout)\nEither add again=true" in message
    assert "would mix two" in refusal(train, "imports=[ideas]", f"continue_from={first}", "train.max_steps=9")
    assert "would mix two" in refusal(train, "-m", *READER, "seed=1,5")
    assert before == {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    assert localformer.load(first)(torch.zeros(1, 3, 8, 8)).shape == (1, 10)

    train(*READER, "seed=2")
    assert counts() == ["1", "1"]
    said = capsys.readouterr().out
    assert "seeds of other code are not pooled" in said
    accept(message, "--reason=only a test")
    train(*READER, "seed=1")
    assert not (first / "harmless.json").exists()  # the printed command covered only the run that it named
    assert len(result(stopped)["resumed_with"]) == 1
    accept(said)
    assert counts() == ["3"]
    assert ", accepted change" in capsys.readouterr().out
    [declared] = json.loads((stopped / "harmless.json").read_text())["declarations"]
    assert (declared["reason"], declared["changes"][0][0]) == (
        "only a test",
        "imports/parts/layers.py: dropout",
    )
    assert (stopped / "imports/parts/layers.py").read_text() == LAYERS
    assert len(list(stopped.glob("source-*.zip"))) == 2
    with zipfile.ZipFile(stopped / f"source-{result(stopped)['code_digest']}.zip") as kept:
        assert kept.read("imports/parts/layers.py").decode() == LAYERS
        assert (
            kept.read("localformer/training/loop.py") == (REPO / "localformer/training/loop.py").read_bytes()
        )

    Path("parts/layers.py").write_text(LAYERS.replace("0.1", "0.5"))
    train(*READER)
    assert "made by earlier code" in capsys.readouterr().out  # a declaration covers one change


def test_a_table_takes_the_version_with_the_most_seeds_and_again_redoes_its_runs(edit, in_process, capsys):
    def cells(seeds, *options, again=""):
        """Of the ViT, of the Localformer and of their difference."""
        tables("table4", SMOKE[0], f"{SMOKE[1]} {again}", f"--seeds={seeds}", *options)
        lines = table(written("results/smoke/table4.csv")).items()
        ours = [line for (block, _, key), line in lines if "digits" in block and key == "Top-1"]
        return [(line["n"], "other code" in line["marks"]) for line in ours]

    def said():
        return " ".join(capsys.readouterr().out.split())

    cells("0 1", "--run=local")
    edit("classification/task.py", "def fixed(): return 1")
    assert cells("0 1 2", "--run=local") == [("2", False)] * 3  # the table goes on, with seed 2
    assert re.search(
        r"Left out: \S+seed2 has other code .* localformer/classification/task.py: fixed", said()
    )
    tables("status", *SMOKE, "--seeds=0 1 2")
    assert "6 done" in said()

    train(*DIGITS, "train.epochs=3", "train.max_steps=1", *TINY, "again=true")
    assert cells("0 1 2") == [("2", False), ("2", False), ("1", True)]  # a tie, which the newest wins
    assert cells("0 1") == [("2", False)] * 3  # the earlier run of seed 0 counts again
    tables("table4", SMOKE[0], f"{SMOKE[1]} again=true", "--seeds=0 1 2", "--run=plan")
    assert "In all: 3 job(s)" in said()
    for _ in range(2):
        assert cells("0 1 2", "--run=local", again="again=true") == [("3", False)] * 3
        assert len(list(Path("runs/digits").iterdir())) == 6 + 4


def test_again_also_redoes_the_runs_that_start_from_a_run_or_score_it(edit, in_process, capsys):
    def fill(*more):
        tables("table6", SMOKE[0], " ".join([SMOKE[1], *more]), "--seeds=0", "--run=local")
        assert "not run" not in capsys.readouterr().out
        return {
            str(path.parent): result(path.parent)["code_digest"] for path in Path("runs").rglob("result.json")
        }

    before = fill()
    edit("training/learner.py")  # no evaluation depends on it
    after = fill("again=true")
    assert len(after) == 2 * len(before) == 16
    assert {run.replace("-earlier1", ""): code for run, code in after.items() if "-earlier1" in run} == before
    assert fill("again=true") == after


def test_a_declaration_names_only_the_files_that_changed(edit, capsys):
    train(*RUN)
    edit("classification/task.py")
    train(*RUN, "model=mixer_nano", "~model.extra.depth")
    command("accept", "runs", *(result(run)["code_digest"] for run in Path("runs/digits").iterdir()))
    assert capsys.readouterr().out.endswith("the changes to localformer/classification/task.py.\n")


def test_a_run_is_used_under_other_code_and_no_evaluation_mixes_two_versions(trained, edit, capsys):
    words = ("eval_extrapolation", f"checkpoint={trained}", "resize=[grid]", "run_dir=scores")
    command(*words, "sizes=[8]")
    assert "earlier code" not in capsys.readouterr().out
    edit("classification/evaluation.py")
    command(*words, "sizes=[12]")
    assert [[cell["size"] for cell in result(run)["cells"]] for run in ("scores-earlier1", "scores")] == [
        [8],
        [12],
    ]
    command("export", f"checkpoint={trained}", "out=export", "format=hub")
    note = "runs under today's. What differs: localformer/classification/evaluation.py: EDITED."
    assert capsys.readouterr().out.count(note) == 2
    assert "not the code of a run" in refusal(command, "accept", "scores", "0123", "4567")


def test_an_edit_while_a_command_starts_is_refused(edit, monkeypatch):
    monkeypatch.setattr("localformer.train.recover_checkpoint", lambda _: edit("training/learner.py"))
    assert "learner.py changed while this command was starting" in refusal(train, *RUN)


def test_a_local_sweep_keeps_the_code_that_it_started_with(ideas):
    Path("rate.txt").write_text("0.2")
    beside = "float(open(__file__.replace('parts/layers.py', 'rate.txt')).read())"
    Path("parts/layers.py").write_text(LAYERS.replace("0.1", beside))
    with started("-m", *READER, "seed=0,1", "runs_dir=runs/12:00") as sweep:
        wait_until(lambda: next(Path("runs").glob("*/.sweeps/*/jobs.json"), None))
        shutil.rmtree("parts")
        Path("ideas.py").write_text("raise SystemExit('edited')")
        said = sweep.communicate(timeout=120)[0]
    assert sweep.returncode == 0, said
    assert counts() == ["2"]


def test_status_shows_a_users_own_runs_and_runs_none_of_their_code(ideas, trained, capsys):
    stop_at(2, *READER, "train.log_every=1", "runs_dir=runs/mine")
    shutil.copytree(trained, "runs/finished")
    Path("ideas.py").write_text("open('ran', 'w')")
    tables("status", "--scale=smoke")
    said = capsys.readouterr().out.partition("The tables at")[2]
    assert re.search(
        rf"done +\S+finished\n +epoch 6.0, step 132, top-1 {result(trained)['top1']:.2f}\n", said
    )
    assert re.search(
        r"missing +\S+reader\S+\n +stopped at epoch 0.1, step 2, .*\n +It was begun by earlier code", said
    )
    assert not Path("ran").exists()
