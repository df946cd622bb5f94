"""An ablation. docs/own-ideas.md shows how to train it beside its baseline."""

from typing import Any

import torch

import localformer


@localformer.ablation
def no_norm(model: Any) -> None:
    model.aggregator.norm = torch.nn.Identity()
