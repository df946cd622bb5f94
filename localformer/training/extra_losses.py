"""A model's own loss terms: `extra_losses()`, which training calls after each forward pass."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from localformer.errors import UserError
from localformer.runs.metrics import TERM
from localformer.training.ranks import Ranks

Terms = dict[str, Tensor]


class Loss(NamedTuple):
    total: Tensor
    terms: Mapping[str, Tensor] = {}  # the model's own terms, which `total` includes


class ExtraLosses:
    """If the model's method has a parameter, it receives each image's loss on the task, as a reward needs."""

    def __init__(self, model: nn.Module) -> None:
        self.method: Callable[..., object] | None = getattr(model, "extra_losses", None)
        self.takes_losses = self.method is not None and bool(inspect.signature(self.method).parameters)

    def added_to(self, task_loss: Tensor) -> Loss:
        """`task_loss` is [B] if the model `takes_losses`, and otherwise the batch's mean."""
        if self.method is None:
            return Loss(task_loss)
        terms = self.method(task_loss.detach()) if self.takes_losses else self.method()
        if not isinstance(terms, Mapping):
            raise UserError(
                f"extra_losses() must return a dict of named terms, not a {type(terms).__name__}."
            )
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.ndim != 0:
                raise UserError(
                    f"The term {name!r} of extra_losses() must be a scalar tensor. Return its mean over the batch."
                )
        named = {f"{TERM}{name}": term.float() for name, term in terms.items()}
        return Loss(sum(named.values(), task_loss.mean()), named)


def read_terms(steps: Sequence[Terms], ranks: Ranks) -> list[dict[str, float]]:
    """Each step's terms, averaged over the ranks. A term counts as 0 on a rank that did not return it."""
    own = [{name: float(term) for name, term in terms.items()} for terms in steps]
    return [mean_terms(step) for step in zip(*ranks.gather(own), strict=True)]


def mean_terms(each: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for terms in each for name in terms)
    return {name: sum(terms.get(name, 0) for terms in each) / len(each) for name in names}
