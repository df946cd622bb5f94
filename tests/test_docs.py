"""The commands, settings, files and links that the docs name exist."""

import argparse
import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import tables
from PIL import Image

from localformer.cli.overrides import COMMANDS
from localformer.cli.settings import compose
from localformer.cli.stored_settings import split_config_path
from localformer.config.identity import leaves
from localformer.curves.orders import CURVES
from tests.support import REPO, make, on_hub, script

PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted(REPO.glob("docs/*.md"))]
INSTALLED = {
    "localformer-predict": "predict",
    "localformer-eval": "eval_extrapolation",
    "localformer-features": "features",
    "localformer-export": "export",
    "localformer-train-cls": "train_cls",
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands():
    pages = [*PAGES, REPO / "results/records/README.md"]
    typed = "".join(block for page in pages for block in blocks(page, "(?:sh|console)"))
    lines = [line.removeprefix("$ ") for line in typed.replace("\\\n", " ").splitlines()]
    found = (shlex.split(line, comments=True) for line in lines)
    ours = (words for words in found if words and words[0] in ("make", "python", *INSTALLED))
    return [
        words for words in ours if words[:2] != ["python", "-c"]
    ]  # tests/curves/test_alone.py runs that one


class Understood(Exception):
    """Ends a script that has accepted its options, before its work."""


def check_make(*words):
    """Runs each script that `make` would, as far as it reads its options. A table also composes its runs."""
    dry = make("--dry-run", *words)
    assert dry.returncode == 0, dry.stderr
    Path("examples").symlink_to(REPO / "examples")

    def stopping(parse):
        def only_parse(*arguments):
            parse(*arguments)
            raise Understood

        return only_parse

    names = ("parse_args", "parse_intermixed_args")
    parsers = {name: stopping(getattr(argparse.ArgumentParser, name)) for name in names}

    def only_plan(options, *_):
        tables._plan(options)
        raise Understood

    for line in dry.stdout.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line)
        if program == ":" or "pytest" in arguments[:3]:
            continue
        if arguments[0].endswith("with_words.py"):
            end = arguments.index("--")
            arguments = [*arguments[end + 1 :], *shlex.split(" ".join(arguments[1:end]))]
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(sys, "argv", arguments[arguments[0] == "-m" :]))
            stack.enter_context(
                mock.patch.dict(os.environ, PATH="")
            )  # whatever goes wrong, it finds no sbatch
            stack.enter_context(pytest.raises(Understood))
            if arguments[0].endswith("tables.py"):
                steps = dict.fromkeys(("_make_tables", "_print_plan", "_print_status"), only_plan)
                stack.enter_context(mock.patch.multiple(tables, **steps))
                tables.main()
            stack.enter_context(mock.patch.multiple(argparse.ArgumentParser, **parsers))
            import_module(arguments[1]).main() if arguments[0] == "-m" else script(*arguments)


@pytest.mark.parametrize(
    "words",
    ["table4 SCALE=nonsense", "table4 ARGS=train.epoch=1", "table8 SCALE=medium", "figure8 ARGS=--nonsense"],
)
def test_a_wrong_make_command_would_be_noticed(words):
    with pytest.raises(SystemExit):
        check_make(*words.split())


@pytest.mark.parametrize("words", commands(), ids=" ".join)
def test_a_command_is_understood(words, capsys):
    if words[0] == "make":
        variables = {word.partition("=")[0] for word in words if "=" in word}
        assert variables <= set(re.findall(r"^([A-Z]+) \??=", (REPO / "Makefile").read_text(), re.MULTILINE))
        check_make(*words[1:])
        return
    name, *arguments = words[1:] if words[0] == "python" else [INSTALLED[words[0]], *words[1:]]
    if "/" in name:
        with pytest.raises(SystemExit, match="0"):
            script(name, "--help")
        assert {word for word in arguments if word.startswith("--")} <= set(capsys.readouterr().out.split())
        return
    if run := re.search(r"(?:continue_from=|--config-path )(\S+)", " ".join(arguments)):
        shutil.copytree(REPO / "tests/runs/format2/classifier", run[1])
        if "--config-path" in arguments:
            assert split_config_path(arguments)[0] == Path(run[1])
            return
    if "-m" in arguments:  # the first job of the sweep
        arguments = [word.partition(",")[0] for word in arguments]
    Path("examples").symlink_to(REPO / "examples")
    Path("classes.txt").write_text("n01440764\n")
    assert compose(name.removesuffix(".py"), [word for word in arguments if not word.startswith("-")])


@each_page
def test_settings_exist(page):
    keys = {key for schema in COMMANDS.values() for key, _ in leaves(asdict(schema()))}
    keys |= {
        "model.extra",
        "model.ablation_args",
        "optimizer.groups",
        "model.preprocess",
        "model.classes",
        "train.log",
    }
    groups = "|".join({key.partition(".")[0] for key in keys if "." in key})
    assert (
        set(re.findall(rf"`\+?((?:{groups})\.[a-z_]+)", page.read_text())) - {"slurm.json", "train.py"}
        <= keys
    )


@each_page
def test_links_and_files_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    files = [
        REPO / path
        for path in re.findall(r"`((?:localformer|conf|scripts|analysis|examples|tests)/[\w/.]+)`", text)
    ]
    assert [path for path in links + files if not path.exists()] == []


@each_page
def test_a_link_to_a_section_finds_its_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE
        )
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target


def test_the_pages_that_the_code_names_exist():
    sources = [
        path for folder in ("localformer", "analysis", "examples") for path in (REPO / folder).rglob("*.py")
    ]
    sources += REPO.glob("conf/**/*.yaml")
    named = {page for path in sources for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert "docs/large-images.md" in named
    assert {Path(page).name for page in named} <= {page.name for page in PAGES}


@pytest.mark.parametrize(
    "example",
    blocks(REPO / "docs/api.md", "python"),
    ids=lambda code: re.findall(r"localformer\.(\w+)", code)[0],
)
def test_an_example_of_the_interface_runs(example):
    for name in re.findall(r'"timm:(.*?)"', example):
        on_hub(f"timm/{name}")
    Image.new("RGB", (300, 240)).save("image.jpg")
    with mock.patch.dict(CURVES):
        exec(example, {"__name__": "example"})


@pytest.mark.parametrize("module", ["", ".curves", ".models", ".windows", ".measures", ".segmentation"])
def test_every_public_name_has_an_example(module):
    called = re.findall(r"(\w+)\(|@(?:\w+\.)?(\w+)", "".join(blocks(REPO / "docs/api.md", "python")))
    assert set(import_module(f"localformer{module}").__all__) <= {"".join(each) for each in called}
