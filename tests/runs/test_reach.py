"""A run's code is what the run can reach."""

from pathlib import Path

import pytest

from localformer.cli.settings import compose
from localformer.provenance.source import Snapshot, digest_of_code

IDEAS = """
import timm
import torch
from timm.models import register_model
from torch import nn

import localformer
from parts import gain as scale

WIDTH = 8
LAYERS = {}
default_cfgs = {"mine.tag": {"classifier": "head"}}


def helper():
    return scale() * WIDTH


def spare():
    return 1


class Net(nn.Module):
    def forward(self, images):
        return localformer.flatten(images, "own") * helper()


@register_model
def inner(**arguments):
    return Net()


@register_model
def mine(**arguments):
    return timm.create_model("inner")


@localformer.ablation
def cut(model):
    model.head = nn.Identity()


@localformer.curve
def own(height, width):
    return torch.arange(height * width)
"""
PARTS = "def gain():\n    return 2\n\n\ndef other():\n    return 3\n"
MINE = ("model=timm", "model.name=mine", "flatten=own")
ABLATED = ("model=vit_nano", "model.ablation=cut")
UNUSED = """
import logging, math
import torch.nn.functional as F
from dataclasses import dataclass

DEPTH = 4
log = logging.getLogger(__name__)


@dataclass
class Sizes:
    depth: int = DEPTH


class Second(nn.Module):
    '''Like `spare`.'''

    @property
    def size(self):
        return F.relu(math.pi * spare())


@register_model
def second(**arguments):
    return Second()


if __name__ == "__main__":
    print(second())
"""


def code(words, ideas=IDEAS, parts=PARTS):
    Path("ideas.py").write_text(ideas)
    Path("parts.py").write_text(parts)
    config = compose("train_cls", ["imports=[ideas.py]", "dataset=digits", *words])
    return digest_of_code(Snapshot().source(config).code)


@pytest.mark.parametrize("words", [MINE, ABLATED])
def test_what_the_run_does_not_use_does_not_count(words):
    edited = IDEAS.replace("return 1", "return 2").replace(
        "    return torch.ar", "    print(1)\n    return torch.ar"
    )
    edited = edited.replace('{"mine.tag"', '{"second": {}, "mine.tag"') + UNUSED
    assert code(words, edited, PARTS.replace("3", "4")) == code(words)


def test_a_baseline_is_the_same_with_and_without_the_file():
    assert code(["model=vit_nano"]) == code(["model=vit_nano", "imports=[]"])


@pytest.mark.parametrize(
    ("old", "new", "reaches_the_model", "reaches_the_ablation"),
    [
        ("WIDTH = 8", "WIDTH = 9", True, False),
        ("scale() * WIDTH", "scale() + WIDTH", True, False),
        ("return Net()", "return Net().half()", True, False),
        ("gain as scale", "other as scale", True, False),
        ('"classifier": "head"', '"global_pool": "max"', True, False),
        ("nn.Identity()", "nn.ReLU()", False, True),
        ("from torch import nn", "from timm import layers as nn", True, True),
    ],
)
def test_a_definition_counts_for_the_runs_that_reach_it(old, new, reaches_the_model, reaches_the_ablation):
    changed = [code(words, IDEAS.replace(old, new)) != code(words) for words in (MINE, ABLATED)]
    assert changed == [reaches_the_model, reaches_the_ablation]


def test_a_definition_of_another_module_counts():
    assert code(MINE, parts=PARTS.replace("2", "5")) != code(MINE)


@pytest.mark.parametrize(
    "statement",
    [
        "torch.set_default_dtype(torch.float64)",
        "nn.GELU = nn.ReLU",
        "import a_library_that_patches_torch",
        "from torch.nn import *",
        "STATE = torch.manual_seed(1)",
        "WIDTH = 9",
        "def f(x=torch.manual_seed(1)): pass",
        "@LAYERS.setdefault\ndef f(): pass",
        "class A:\n    torch.manual_seed(1)",
        "class A(metaclass=type): pass",
        "@register_model\ndef vit_nano(**arguments): return Net()",
    ],
)
def test_a_statement_that_may_change_any_run_counts(statement):
    assert code(["model=vit_nano"], f"{IDEAS}\n{statement}") != code(["model=vit_nano"])


@pytest.mark.parametrize(
    "call",
    [
        "globals()[name]()",
        "getattr(__import__('ideas'), name)()",
        "timm.create_model(name)",
        "eval(name)",
        "partial(timm.create_model, num_classes=1)(name)",
        "default_cfgs[name]",
        "getattr(parts, name)",
        "sys.modules[__name__].spare()",
    ],
)
def test_everything_counts_where_a_name_is_computed(call):
    ideas = IDEAS.replace("nn.Identity()", call)
    assert code(ABLATED, ideas.replace("return 1", "return 2")) != code(ABLATED, ideas)


def test_an_ablation_may_look_up_a_layer_by_its_name():
    ideas = IDEAS.replace("nn.Identity()", "getattr(model, name)")
    assert code(ABLATED, ideas + UNUSED) == code(ABLATED, ideas)


def test_the_last_of_two_files_with_one_name_is_known():
    parts = f"{PARTS}import localformer\n@localformer.ablation\ndef cut(model): pass"
    ideas = IDEAS.replace("from parts import gain as scale", "")
    orders = ("imports=[ideas.py,parts.py]", "imports=[parts.py,ideas.py]")
    assert len({code((*ABLATED, each), ideas, parts) for each in orders}) == 2


def test_the_place_of_a_statement_that_reads_a_table_counts():
    first, second = "GAIN = LAYERS['a']\n", "LAYERS['a'] = 2\n"
    assert code(ABLATED, IDEAS + first + second) != code(ABLATED, IDEAS + second + first)


def test_a_curve_counts_by_its_text_only_where_no_order_is_recorded():
    called = IDEAS.replace("nn.Identity()", "own(2, 2)")
    named = IDEAS.replace("def own", "def shuffle")
    at_import = f"{IDEAS}def read():\n    return localformer.order('own', 2, 2)\nORDER = read()"
    for words, ideas in (
        (ABLATED, called),
        (ABLATED, at_import),
        (("model=vit_nano", "flatten=shuffle"), named),
    ):
        assert code(words, ideas.replace("height * width)", "height * width).flip(0)")) != code(words, ideas)
