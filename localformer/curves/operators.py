"""Custom operators, which hide a curve's Python from `torch.compile`.

torch has them from release 2.4. Under an earlier torch the results are the same, but `torch.compile` breaks its graph.
The compiler of torch 2.4 also rejects `isinstance(x, A | B)` and `getattr` with a default on a tensor, so the
code that it traces has neither.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Function = Callable[..., Tensor]
Public = TypeVar("Public", bound=Callable[..., object])
HAS_OPERATORS = hasattr(torch.library, "custom_op")
# `localformer` or `localformer_curves`, so that one process can import both distributions.
NAMESPACE = __name__.partition(".")[0]


def as_operator(name: str, schema: str, function: Function, fake: Function) -> Function:
    """`fake` gives an empty tensor of the result's shape.

    The `schema` is written out, because each release of torch infers it from another set of annotations.
    """
    if not HAS_OPERATORS:
        return function
    operator = torch.library.custom_op(
        f"{NAMESPACE}::{name}", function, mutates_args=(), schema=f"({schema}) -> Tensor"
    )
    operator.register_fake(fake)
    return operator


def eager_without_operators(function: Public) -> Public:
    """The compiler of an earlier torch fails on dynamic shapes in these functions, so it is told to skip them."""
    return function if HAS_OPERATORS else torch.compiler.disable(function)


def needs_operator() -> bool:
    return HAS_OPERATORS and torch.compiler.is_compiling()
