"""`train.freeze`: parameters that training leaves as they are."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from localformer.errors import UserError
from localformer.models.abilities import classifier_names


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern selects parameters by name, or all those of a layer. `backbone` is all but the head."""
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        chosen = [
            name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if pattern == "backbone" and not chosen and (heads := classifier_names(model)):
            chosen = [name for name in parameters if not name.startswith(tuple(f"{head}." for head in heads))]
        if not chosen:
            beginnings = ", ".join(dict.fromkeys(name.split(".")[0] for name in parameters))
            raise UserError(
                f"train.freeze: {pattern} selects no parameter. This model's begin with: {beginnings}."
            )
        for name in chosen:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError(
            f"train.freeze={list(patterns)} leaves nothing to train. For the head alone, use backbone."
        )


def set_training_mode(model: nn.Module) -> None:
    """A frozen batch norm also keeps its statistics."""
    model.train()
    for layer in batch_norms(model):
        if layer.weight is not None and not layer.weight.requires_grad:
            layer.eval()


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
