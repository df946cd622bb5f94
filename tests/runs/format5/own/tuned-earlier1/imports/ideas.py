import torch

import localformer


@localformer.curve
def rolled(height, width):
    return torch.arange(height * width).roll(1)
