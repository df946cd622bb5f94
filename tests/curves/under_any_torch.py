"""Checks the installed `localformer_curves` under whichever torch this Python has. It needs nothing else."""

import localformer_curves as curves
import torch


@curves.curve
def drawn(height, width):
    return torch.randperm(height * width)


def round_trip(maps, order):
    return curves.fold(2 * curves.flatten(maps, order), maps.shape[-2:], order)


maps, points = torch.randn(2, 3, 5, 6, requires_grad=True), torch.rand(50, 3)
has_operators = hasattr(torch.library, "custom_op")
for order in ("hilbert", "drawn", torch.randperm(30)):
    for function in (round_trip, torch.compile(round_trip, backend="aot_eager", fullgraph=has_operators)):
        assert torch.equal(result := function(maps, order), 2 * maps)
        assert torch.equal(torch.autograd.grad(result.sum(), maps)[0], torch.full_like(maps, 2))
compiled = torch.compile(curves.order_points, backend="aot_eager", fullgraph=has_operators)
assert torch.equal(compiled(points, "hilbert"), curves.order_points(points, "hilbert"))
print(f"The curves work under torch {torch.__version__}")
