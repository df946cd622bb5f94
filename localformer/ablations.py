"""Ablations: a user's functions that change a built model, and that a run names with `model.ablation`."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import nn

from localformer.errors import UserError, require, suggest

Function = TypeVar("Function", bound=Callable[..., nn.Module | None])
ABLATIONS: dict[str, Callable[..., nn.Module | None]] = {}


class DoesNotApply(UserError):
    """An ablation raised an error on this model."""


def ablation(function: Function) -> Function:
    """Register a function as an ablation, under the function's name.

    It gets the built model, or in segmentation the backbone. It changes the model in place, or returns another.
    Its keyword arguments come from `model.ablation_args`.
    """
    name = getattr(function, "__name__", "")
    require(
        name.isidentifier(),
        "An ablation takes its function's name. Write `@ablation` above `def NAME(model)`.",
    )
    ABLATIONS[name] = function
    return function


def check_ablation(name: str, arguments: Mapping[str, object]) -> None:
    """The user's modules must be imported."""
    require(
        name in ABLATIONS,
        f"There is no ablation {name}.{suggest(name, ABLATIONS)} Write `@localformer.ablation` above its function, "
        "and add imports=[FILE].",
    )
    try:
        inspect.signature(ABLATIONS[name]).bind("the model", **arguments)
    except TypeError as error:
        raise UserError(
            f"The ablation {name} cannot be called: {error}. It takes the model, and then each argument that you "
            "give as +model.ablation_args.KEY=VALUE."
        ) from None


def ablate(model: nn.Module, name: str | None, arguments: Mapping[str, object]) -> nn.Module:
    if name is None:
        return model
    check_ablation(name, arguments)
    try:
        changed = ABLATIONS[name](model, **arguments)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[:2][-1]  # in the user's function
        raise DoesNotApply(
            f"The ablation {name} fails on this model, in line {place.lineno} of {place.filename}: "
            f"{type(error).__name__}: {error}"
        ) from error
    require(
        changed is None or isinstance(changed, nn.Module),
        f"The ablation {name} returned a {type(changed).__name__}. Return a model, or nothing.",
    )
    return model if changed is None else changed
