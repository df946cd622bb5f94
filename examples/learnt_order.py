"""A scan that learns its order by REINFORCE, after REOrder (Kutscher et al., arXiv 2505.23751).

Each patch has a score. In training, each image is read in its own random order, in which a patch with a higher score
tends to come earlier (the Plackett-Luce distribution). Orders that gave a low loss become more likely.
"""

from typing import Any

import torch
from timm.layers import to_2tuple
from timm.models import build_model_with_cfg, register_model
from torch import Tensor, nn

from localformer.models import ScanBlock


class LearntOrder(nn.Module):
    def __init__(self, num_classes: int, img_size: int | tuple[int, int] = 32, width: int = 32) -> None:
        super().__init__()
        height, across = to_2tuple(img_size)
        patch = max(min(height, across) // 8, 2)
        grid = height // patch, across // patch
        self.embed = nn.Conv2d(3, width, patch, stride=patch)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, width, *grid))
        self.forwards, self.backwards = (ScanBlock(width, state_size=16, mlp_ratio=2) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, num_classes)
        self.scores = nn.Parameter(torch.linspace(0, -1, grid[0] * grid[1]))  # it starts from rows

    def forward(self, images: Tensor) -> Tensor:
        logits = (2 * len(self.scores) * self.scores).expand(len(images), -1)  # [B, N]
        # Sorting after adding Gumbel noise draws from the Plackett-Luce distribution.
        noise = -torch.empty_like(logits).exponential_().log() if self.training else 0
        order = (logits + noise).argsort(descending=True)  # [B, N]
        last_first = logits.gather(1, order).flip(1)
        self.log_probability = (last_first - last_first.logcumsumexp(1)).sum(1)  # [B]
        maps = self.forwards(self.embed(images) + self.pos_embed, order=order)
        maps = self.backwards(maps, order=order.flip(1))
        return self.head(self.norm(maps.flatten(2).mT).mean(1))

    def extra_losses(self, losses: Tensor) -> dict[str, Tensor]:
        """`losses` is each image's loss on the task, [B]. An image's baseline is the mean loss of the others.

        An image that is alone in its micro-batch has a baseline of 0. The expected gradient is the same at any split.
        """
        others = (losses.sum() - losses) / max(len(losses) - 1, 1)
        return {"policy": ((losses - others) * self.log_probability).mean() / len(self.scores)}


default_cfgs: dict[str, Any] = {"learnt_order": {}}  # timm looks for this name


@register_model
def learnt_order(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """timm's builder also loads the weights of an export."""
    return build_model_with_cfg(
        LearntOrder, "learnt_order", pretrained, kwargs_filter=("in_chans",), **arguments
    )
