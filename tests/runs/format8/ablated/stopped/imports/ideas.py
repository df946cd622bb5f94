import torch

import localformer


@localformer.ablation
def leaky(model, slope=0.1):
    model.aggregator.norm = torch.nn.LeakyReLU(slope)
