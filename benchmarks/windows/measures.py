"""What the benchmark of windows measures besides time and memory: operator calls, and how close features are."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def operator_calls(work: Callable[[], object]) -> int:
    """Without views, for which a GPU launches nothing."""
    with _Counter() as counter:
        work()
    return counter.calls


class _Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += not operator.is_view and operator is not torch.ops.aten._unsafe_view.default
        return operator(*args, **kwargs or {})


def cosine(features: Tensor, reference: Tensor) -> float:
    """Of two [C, h, w] maps: the mean over their patches."""
    return F.cosine_similarity(features.float(), reference.float(), dim=0).mean().item()
