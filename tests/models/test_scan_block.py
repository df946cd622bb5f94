"""`ScanBlock`, as a block of one's own network."""

import pytest
import torch

import localformer
from localformer.errors import UserError
from localformer.models import ScanBlock

CROSS = ["zigzag", "column", "zigzag_reversed", "column_reversed"]


def block(curve, **options):
    torch.manual_seed(0)
    return ScanBlock(16, curve, state_size=4, **options)


@pytest.mark.parametrize("curve", ["hilbert", "column_reversed", "shuffle3"])
def test_a_change_reaches_only_the_cells_after_it_on_the_curve(curve):
    torch.manual_seed(0)
    block, maps, order = (
        ScanBlock(16, curve, grid_conv=False),
        torch.randn(1, 16, 5, 7),
        localformer.order(curve, 5, 7),
    )
    changed = maps.clone()
    changed.view(16, 35)[:, order[20]] += torch.randn(16)
    moved = localformer.flatten((block(changed) - block(maps)).abs().sum(1), curve)[0]
    assert (moved[:20] < 1e-5).all()
    assert (moved[20:24] > 1e-3).all()


def test_the_chunks_do_not_change_the_function(monkeypatch):
    block, maps = ScanBlock(16, "hilbert"), torch.randn(1, 16, 9, 11)
    short = block(maps)
    monkeypatch.setattr("localformer.models.scan_block._chunk_size", lambda tokens: 64)
    torch.testing.assert_close(block(maps), short, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("curves", "grid"), [(CROSS, (5, 7)), (["hilbert", "local2_reversed"], (3, 4, 5))])
def test_a_merged_block_equals_its_scans_done_one_by_one(curves, grid):
    merged, maps = block(curves), torch.randn(2, 16, *grid)
    cells = maps.movedim(1, -1)
    cells = cells + merged.grid_conv(cells)
    tokens, total = merged.norm1(cells).flatten(1, -2), torch.zeros(2, maps[0, 0].numel(), 16)
    for curve, mamba in zip(curves, [merged.scan, *merged.other_scans], strict=True):
        order = localformer.order(curve, *grid)
        total[:, order] += mamba(tokens[:, order])
    cells = cells + total.view(cells.shape) / len(curves)
    torch.testing.assert_close(merged(maps), (cells + merged.mlp(merged.norm2(cells))).movedim(-1, 1))
    assert not torch.equal(merged.scan.in_proj.weight, merged.other_scans[0].in_proj.weight)


@pytest.mark.parametrize("options", [{}, {"scan": False}])
def test_a_clip_of_one_frame_is_an_image(options):
    own, maps = block("hilbert", **options), torch.randn(2, 16, 5, 6)
    torch.testing.assert_close(own(maps[:, :, None])[:, :, 0], own(maps))


def test_each_image_gets_its_own_order():
    names, maps = ["hilbert", "spiral", "shuffle1"], torch.randn(3, 16, 4, 6)
    orders = torch.stack([localformer.order(name, 4, 6) for name in names])
    alone = torch.cat([block(name)(image[None]) for name, image in zip(names, maps, strict=True)])
    torch.testing.assert_close(block("zigzag")(maps, order=orders), alone)
    torch.testing.assert_close(block("zigzag")(maps, order=orders.numpy()), alone)
    compiled = torch.compile(block("zigzag"), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(maps, order=orders), alone)
    both_ways = block(CROSS[:2])(maps, order=[orders, orders[0].flip(0)])
    torch.testing.assert_close(both_ways[1:2], block(["spiral", "hilbert_reversed"])(maps[1:2]))


def test_the_grid_convolution_adds_the_neighbours_on_the_grid():
    own, maps = block("shuffle0"), torch.randn(1, 16, 5, 5)
    for weight in (own.scan.out_proj.weight, own.mlp.fc2.weight):
        torch.nn.init.zeros_(weight)
    changed = maps.clone()
    changed[..., 1, 3] += 1
    reached = (own(changed) != own(maps)).any(1)[0]
    assert reached[:3, 2:].all() and reached.sum() == 9


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: block([]), "Give a curve"),
        (lambda: block(CROSS, by_direction=True), "one curve with by_direction"),
        (lambda: block("zigzag")(torch.zeros(1, 16, 4)), "takes .B, 16, H, W. or .B, 16, D, H, W."),
        (lambda: block(CROSS)(torch.zeros(1, 16, 2, 2), order=torch.arange(4)), "4 curve.* 1 order"),
        (lambda: block("zigzag", by_direction=True)(torch.zeros(1, 16, 2, 2), torch.arange(4)), "own curve"),
    ],
)
def test_what_a_block_cannot_do_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_one_export_of_a_block_serves_every_size():
    block, maps = ScanBlock(8, "hilbert").eval(), torch.randn(2, 8, 13, 11)
    free = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(block, (torch.zeros(2, 8, 10, 19),), dynamic_shapes=(free,))
    torch.testing.assert_close(exported.module()(maps), block(maps), atol=1e-5, rtol=0)


@torch.no_grad()
def test_large_activations_stay_finite_under_fp16_autocast():
    torch.manual_seed(0)
    block, maps = ScanBlock(64, "hilbert").eval(), torch.randn(2, 64, 16, 16)
    block.scan.in_proj.weight *= 25
    with torch.autocast("cpu", torch.half):
        half = block(maps)
    torch.testing.assert_close(half.float(), block(maps), atol=0.02, rtol=0)
