"""For imports=: models that do what our own never do."""

import random

import numpy as np
import torch
import torch.distributed as dist
from timm.models import register_model
from torch import nn

AT_IMPORT = random.random()


class Plain(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(192, num_classes)

    def forward(self, images):
        return self.head(images.flatten(1))


class Drawing(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.order = random.sample(range(192), 192)

    def forward(self, images):
        noise = torch.from_numpy(np.random.rand(192)).float() * random.random() * AT_IMPORT
        return self.head(images.flatten(1)[:, self.order] + noise)


class LateLoss(Plain):
    """Its second layer is used only by its extra loss, and only from the third step."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.late = nn.Linear(192, 1)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, images):
        self.images = images.flatten(1)
        self.steps += self.training
        return self.head(self.images)

    def extra_losses(self):
        return {"late": self.late(self.images).square().mean()} if self.steps > 2 else {}


class Exchanging(nn.SyncBatchNorm):
    """As SyncBatchNorm does on CUDA, it waits for the other ranks while it trains."""

    @torch.compiler.disable
    def forward(self, values):
        if self.training:
            dist.all_reduce(torch.zeros(1000))
        return values + 0 * (self.weight + self.bias)


class Synced(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.norm = Exchanging(num_classes)

    def forward(self, images):
        return self.norm(super().forward(images))


@register_model
def unusual(
    kind="Drawing",
    num_classes=10,
    pretrained=False,
    pretrained_cfg=None,
    pretrained_cfg_overlay=None,
    cache_dir=None,
):
    return globals()[kind](num_classes)
