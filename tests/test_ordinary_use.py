"""Things that a user tries with the examples, and what the code assumes about its libraries."""

import sys
from pathlib import Path
from types import ModuleType

import pytest
import timm
import torch

import localformer
from localformer.curves.orders import CURVES
from localformer.models import ScanBlock
from tests.support import DIGITS, REPO, TINY, checkpoint, command, refusal, table, tables, train, written


@pytest.mark.parametrize(
    ("file", "name", "is_built_by_timm"),
    [
        ("examples/my_ideas.py", "scan_gru", True),
        ("examples/learnt_order.py", "learnt_order", True),
        ("tests/training/own_terms.py", "penalised", False),
    ],
)
def test_a_users_model_is_exported_for_the_hub(file, name, is_built_by_timm):
    imports, images = f"imports=[{REPO / file}]", torch.randn(2, 3, 8, 8)
    model = ("model=timm", f"model.name={name}", "dataset=digits", "train.max_steps=2")
    train(imports, *model, "run_dir=run")
    command("export", imports, "checkpoint=run", "out=export", "format=hub")
    exports = [localformer.load("timm:local-dir:export")]
    if is_built_by_timm:
        exports.append(timm.create_model("local-dir:export", pretrained=True).eval())
    for export in exports:
        torch.testing.assert_close(export(images), localformer.load("run")(images))
    assert ("Do not open this export with `timm" in Path("export/README.md").read_text()) != is_built_by_timm
    train(imports, *model, "init=timm:local-dir:export", "run_dir=tuned")


def test_an_export_gives_init_its_sizes():
    train(*DIGITS, *TINY, "train.max_steps=1", "run_dir=run")
    command("export", "checkpoint=run", "out=export", "format=hub")
    train(*DIGITS, "init=timm:local-dir:export", "train.max_steps=1", "run_dir=tuned")
    assert checkpoint("tuned")["model"]["pos_embed"].shape[-1] == 8


@pytest.fixture
def even(monkeypatch):
    def pairs(height, width):
        assert height % 2 == width % 2 == 0
        return torch.arange(height * width).view(height // 2, 2, width).mT.flatten()

    monkeypatch.setitem(CURVES, "even", pairs)


@pytest.mark.parametrize("model", ["scan_nano", "mixer_nano", "fpn_mlp_nano", "vit_nano model.window=4"])
def test_a_curve_that_needs_even_sides_is_tried_on_no_other_grid(even, model):
    name, *more = model.split()
    arguments = {"window": 4} if more else {}
    assert timm.create_model(name, flatten="even", **arguments)(torch.zeros(1, 3, 32, 32)).isfinite().all()


def test_a_block_takes_a_list_of_names_as_its_orders():
    maps, block = torch.randn(1, 8, 4, 4), ScanBlock(8, state_size=2)
    assert torch.equal(block(maps, order=["hilbert"]), block(maps, order=localformer.order("hilbert", 4, 4)))


def test_make_orders_compares_a_learnt_order_with_each_of_the_scans(in_process):
    given = (
        f"imports=[{REPO}/examples/learnt_order.py] model=learnt_order optimizer.lr=1e-3 train.max_steps=1"
    )
    tables(
        "orders",
        "--scale=smoke",
        "--run=local",
        "--mixers=scan",
        "--orders=zigzag hilbert",
        "--seeds=1",
        f"--args={given}",
    )
    compared = {
        row
        for block, row, _ in table(written("results/smoke/orders.csv"))
        if block.endswith("scan: differences")
    }
    assert compared == {"learnt_order, none, Scan, zigzag", "learnt_order, none, Scan, hilbert"}


@pytest.mark.parametrize(
    ("arguments", "is_fused"),
    [
        ({}, True),
        ({"kernel": 1}, False),
        ({"kernel": 5}, False),
        ({"num_heads": 4}, False),
        ({"state_size": 2}, False),
    ],
)
def test_a_scan_that_causal_conv1d_cannot_take_uses_torchs_path(arguments, is_fused, monkeypatch):
    from transformers.models.mamba2 import modeling_mamba2

    block, maps, calls = ScanBlock(16, **{"state_size": 4} | arguments), torch.randn(2, 16, 3, 3), []
    plain, convolution = block(maps), modeling_mamba2.causal_conv1d_fn
    monkeypatch.setitem(sys.modules, "causal_conv1d", ModuleType("causal_conv1d"))
    monkeypatch.setattr(
        modeling_mamba2, "mamba2_split_conv1d_scan_combined", lambda *_, **__: calls.append(1)
    )
    monkeypatch.setattr(
        modeling_mamba2,
        "causal_conv1d_fn",
        lambda *given, **named: calls.append(1) or convolution(*given, **named),
    )
    torch.testing.assert_close(block(maps), plain)
    assert len(calls) == (2 if is_fused else 0)


def test_the_doctor_tells_hardware_threads_from_cores(monkeypatch, capsys):
    for number in range(4):
        (topology := Path(f"cpu{number}/topology")).mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{number % 2},{number % 2 + 2}\n")
    monkeypatch.setattr("localformer.machine.CPUS", Path.cwd())
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3})
    command("doctor", *DIGITS, *TINY, "--seconds=0")
    assert "4 hardware threads on 2 cores" in capsys.readouterr().out


def test_a_failed_evaluation_leaves_cudnns_search_as_it_was(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    words = (DIGITS[0], "dataset=digit_scenes", "+model.extra.embed_dim=8", "train.max_steps=1")

    def fail(*_):
        assert not torch.backends.cudnn.benchmark
        raise localformer.errors.UserError("no labels")

    monkeypatch.setattr("localformer.segmentation.model.Segmenter.labels", fail)
    assert "no labels" in refusal(command, "train_seg", *words)
    assert torch.backends.cudnn.benchmark
