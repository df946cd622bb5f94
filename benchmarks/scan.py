"""How a plain scan's time and memory grow with the tokens, beside a ViT's."""

from collections.abc import Iterator
from functools import partial

import timm
import torch
from torch import Tensor, nn

from benchmarks.timing import cost, interleaved, precision, rate, spread
from localformer.config.options import Arguments
from localformer.reports.sheet import Block, Cell
from localformer.training.ranks import Ranks

MODELS: dict[str, Arguments] = {"scan_t16": {"grid_conv": False}, "vit_t16": {}}
PATCH = 16
DEPTH = 2  # all blocks cost the same, and twelve would not fit a laptop's memory in training
TOKENS = (256, 1024, 4096, 16384)


def measure_scan(rounds: int) -> Iterator[Block]:
    device = Ranks.alone().device
    for title, is_training in (("A forward pass", False), ("A forward and a backward pass", True)):
        rows: list[list[str | Cell]] = []
        for tokens in TOKENS:
            side = PATCH * round(tokens**0.5)
            image = torch.randn(1, 3, side, side, device=device)
            models = {
                name: timm.create_model(name, img_size=side, depth=DEPTH, **own)
                for name, own in MODELS.items()
            }
            work = {
                name: partial(_run, model.to(device).train(is_training), image)
                for name, model in models.items()
            }
            calls = TOKENS[-1] // tokens  # so that every measurement sees as many tokens
            rates = interleaved({name: partial(rate, work[name], calls, tokens) for name in MODELS}, rounds)
            times = [spread([1e6 / each for each in rates[name]]) for name in MODELS]
            peaks = [f"{1024 * cost(work[name], device)[1]['mib'] / tokens:.0f}" for name in MODELS]
            rows.append([f"{tokens:,}", *times, *peaks])
        columns = [f"{name}, {unit}" for unit in ("µs", "KiB") for name in MODELS]
        yield Block(
            f"{title} of one image through {DEPTH} blocks: the time and the peak memory for each token",
            ["Tokens"],
            columns,
            rows,
        )


def _run(model: nn.Module, image: Tensor) -> None:
    with torch.set_grad_enabled(model.training), precision(image.device):
        logits = model(image)
    if model.training:
        logits.sum().backward()
