"""The optimizer, its groups of parameters, and the schedule of its learning rate."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from timm.models import group_parameters
from timm.optim import Muon
from torch import nn

from localformer.config.checks import read_choice
from localformer.config.schema import GroupConfig, OptimizerConfig
from localformer.errors import UserError
from localformer.files import Json
from localformer.models.registry import classifier_names
from localformer.training.precision import prepare_bf16

log = logging.getLogger(__name__)


def learning_rate(step: int, warmup: int, total: int, config: OptimizerConfig) -> float:
    """The learning rate after `step` finished updates: a linear warm-up, then a cosine or linear decay."""
    if step < warmup:
        return config.warmup_lr + (config.lr - config.warmup_lr) * step / warmup
    progress = (step - warmup) / (total - warmup)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.decay == "cosine" else 1 - progress
    return config.min_lr + (config.lr - config.min_lr) * remaining


class Treatment(NamedTuple):
    """What the optimizer does with one parameter."""

    lr_scale: float  # by which the caller multiplies the scheduled learning rate
    weight_decay: float
    use_fallback: bool  # for Muon: the parameter takes AdamW's update


def treatments(
    model: nn.Module, config: OptimizerConfig, new_layers: Sequence[str] = (), asks_model: bool = True
) -> dict[str, Treatment]:
    """By the name of each parameter that is trained. Layer decay protects pretrained layers, and not `new_layers`.

    Up to format 6, `no_weight_decay()` and a backbone's layers were ignored. The optimizer's state in such a checkpoint
    fits only those groups, which `asks_model=False` gives.
    """
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = config.groups | (_without_decay(model, config) if asks_model else {})
    for key, group in config.groups.items():
        has_effect = group.lr_scale != 1 or group.weight_decay is not None
        if has_effect and not any(_selects(groups[key], *entry) for entry in parameters.items()):
            beginnings = ", ".join(dict.fromkeys(name.split(".")[0] for name in parameters))
            raise UserError(
                f"optimizer.groups.{key} selects no parameter with match={group.match}. "
                f"Patterns cover whole names, as in 'head.*', and this model's names begin with: {beginnings}."
            )
    has_layers = asks_model or hasattr(model, "group_matcher")
    layer_scales = _layer_scales(model, config.layer_decay, new_layers) if has_layers else {}
    hidden = _hidden_weights(model) if config.name == "muon" else parameters
    found = {}
    for name, parameter in parameters.items():
        scale, decay = layer_scales.get(name, 1.0), config.weight_decay
        for group in groups.values():
            if _selects(group, name, parameter):
                scale *= group.lr_scale
                decay = decay if group.weight_decay is None else group.weight_decay
        found[name] = Treatment(scale, decay, name not in hidden)
    return found


def _selects(group: GroupConfig, name: str, parameter: nn.Parameter) -> bool:
    few_dims = group.max_dims is not None and parameter.ndim <= group.max_dims
    return few_dims or any(fnmatchcase(name, pattern) for pattern in group.match)


def _with_method(model: nn.Module, method: str) -> tuple[str, Any] | None:
    """The model or else its first part with this method, as a segmenter's backbone, and the prefix of its names."""
    parts = ((f"{name}." if name else "", part) for name, part in model.named_modules())
    return next((each for each in parts if hasattr(each[1], method)), None)


def _without_decay(model: nn.Module, config: OptimizerConfig) -> dict[str, GroupConfig]:
    """The group `no_decay` as timm's factory makes it: the model's own list replaces the standard patterns."""
    if (group := config.groups.get("no_decay")) is None:
        return {}
    patterns = [*group.match, *(["*.bias"] if group.max_dims else [])]
    if found := _with_method(model, "no_weight_decay"):
        prefix, part = found
        standard = () if prefix else read_choice("optimizer/groups", "standard")["no_decay"]["match"]
        patterns = [each for each in patterns if each not in standard]
        patterns += [prefix + each for each in part.no_weight_decay()]
    return {"no_decay": replace(group, match=patterns)}


def build_optimizer(
    model: nn.Module, config: OptimizerConfig, new_layers: Sequence[str] = (), asks_model: bool = True
) -> torch.optim.Optimizer:
    """It has a parameter group for each of the `treatments`."""
    if config.layer_decay != 1 and not _with_method(model, "group_matcher"):
        log.warning(
            "This model has no group_matcher to name its layers, so optimizer.layer_decay has no effect."
        )
    if config.name == "adamw" and config.momentum != OptimizerConfig().momentum:
        log.warning(
            "optimizer.momentum has no effect on AdamW, whose momentum is the first of optimizer.betas."
        )
    if config.name == "sgd" and config.betas != OptimizerConfig().betas:
        log.warning("optimizer.betas has no effect on SGD, which takes optimizer.momentum.")
    alike: dict[Treatment, list[nn.Parameter]] = defaultdict(list)
    for name, treatment in treatments(model, config, new_layers, asks_model).items():
        alike[treatment].append(model.get_parameter(name))
    groups = [{"params": members, **treatment._asdict()} for treatment, members in alike.items()]
    return {"adamw": _adamw, "muon": _muon, "sgd": _sgd}[config.name](groups, config)


def _adamw(groups: list[Json], config: OptimizerConfig) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, config.lr, (config.betas[0], config.betas[1]), fused=True)


def _muon(groups: list[Json], config: OptimizerConfig) -> torch.optim.Optimizer:
    """timm scales each orthogonalised update to the size of AdamW's, so one learning rate serves both."""
    prepare_bf16(groups[0]["params"][0].device)  # Muon orthogonalises in bf16, whatever the run's precision
    betas = config.betas[0], config.betas[1]
    return Muon(groups, config.lr, momentum=config.momentum, nesterov=True, betas=betas)


def _sgd(groups: list[Json], config: OptimizerConfig) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(groups, config.lr, config.momentum, nesterov=config.momentum > 0, fused=True)
    # Fused SGD allocates these without clearing them, and fills them in its first step. Under fp16 that
    # step is often skipped. Starting from zeros gives the same first step.
    for group in groups if config.momentum else ():
        for parameter in group["params"]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _hidden_weights(model: nn.Module) -> set[str]:
    """The weights that Muon may orthogonalise: those of the layers, without the head and without any table.

    All other parameters take Muon's fallback, which is AdamW with Nesterov momentum. So do those of these weights that
    timm finds too thin for a matrix, such as a norm's or a depthwise convolution's.
    """
    tables = [name for name, layer in model.named_modules() if isinstance(layer, nn.Embedding)]
    excluded = tuple(f"{name}." for name in (*classifier_names(model), *tables))
    names = (name for name, _ in model.named_parameters())
    return {name for name in names if name.endswith("weight") and not name.startswith(excluded)}


def _layer_scales(model: nn.Module, decay: float, new_layers: Sequence[str]) -> dict[str, float]:
    """Each parameter's learning rate scale. The layers are those of timm's `group_matcher`, with the head last."""
    if decay == 1 or (found := _with_method(model, "group_matcher")) is None:
        return {}
    prefix, part = found
    layers = group_parameters(part, part.group_matcher(coarse=False), reverse=True)
    last = max(layers.values()) + bool(prefix)  # what lies around a backbone is its head
    return {
        prefix + name: decay ** (last - layer)
        for name, layer in layers.items()
        if name.split(".")[0] not in new_layers
    }
