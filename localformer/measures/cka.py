"""Centred kernel alignment, by the unbiased minibatch estimator of Nguyen, Raghu and Kornblith (2021)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from localformer.errors import UserError

MIN_BATCH = 4
CHUNK = 2**13  # features at a time: their float64 copy stays in the cache


def gram(features: Tensor) -> Tensor:
    """[n, ...] -> float64 [n, n]: the Gram matrix, centred so that the sum of a product of two is their HSIC."""
    count = len(features)
    if count < MIN_BATCH:
        raise UserError(f"The unbiased estimator needs at least {MIN_BATCH} images in a batch, not {count}.")
    matrix = features.new_zeros((count, count), dtype=torch.float64)
    for part in features.detach().reshape(count, -1).split(CHUNK, dim=1):
        part = part.to(torch.float64, copy=True)
        part -= part[0].clone()  # changes no HSIC, and makes that of a constant layer exactly 0
        matrix.addmm_(part, part.T)
    means = matrix.fill_diagonal_(0).sum(0) / (count - 2)
    means -= means.sum() / (2 * (count - 1))
    return (matrix - means - means[:, None]).fill_diagonal_(0) / (count * (count - 3)) ** 0.5


class Cka:
    """Sums HSIC over batches, among any named layers. Every layer must have seen the same images."""

    def __init__(self) -> None:
        self.layers: list[str] = []
        self.hsic = torch.zeros((), dtype=torch.float64)

    def add(self, grams: Mapping[str, Tensor]) -> None:
        """One batch: each layer's `gram`."""
        self.layers = self.layers or list(grams)
        rows = torch.stack([grams[name].flatten().cpu() for name in self.layers])
        self.hsic = self.hsic + rows @ rows.T

    def matrix(self) -> Tensor:
        """float64 [layers, layers]."""
        own = self.hsic.diagonal()
        if flat := [name for name, value in zip(self.layers, own, strict=True) if not 0 < value < torch.inf]:
            raise UserError(
                f"CKA is undefined for {', '.join(flat[:5])}: the output is the same for every image, or not "
                "finite. Use images that differ, or choose other layers."
            )
        return self.hsic / torch.outer(own.sqrt(), own.sqrt())
