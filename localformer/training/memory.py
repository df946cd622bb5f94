"""Refusing a pass that cannot fit in the device's memory, before the system has to kill the run."""

import os
from typing import Any

import torch

from localformer.errors import UserError
from localformer.runs.failures import OUT_OF_MEMORY


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_pass_fits(model: Any, images: int, precision: str, device: torch.device) -> None:
    """By a lower bound that the model gives, so a pass that would fit is never refused."""
    if not hasattr(model, "activations_per_image") or not all(p.requires_grad for p in model.parameters()):
        return
    needed = images * model.activations_per_image() * (4 if precision == "fp32" else 2)
    if needed > total_memory(device):
        raise UserError(
            f"A pass of {images} image(s) of this size needs at least {needed / 2**30:,.0f} GiB, and the "
            f"{device.type} has {total_memory(device) / 2**30:,.0f}. {OUT_OF_MEMORY} Or lower dataset.image_size."
        )
