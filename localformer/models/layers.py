"""The layers that families share: making tokens, following their order, mixing neighbours, resizing positions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed, freq_bands, global_pool_nlc
from torch import Tensor, nn

from localformer import curves
from localformer.config.options import NeighbourOptions
from localformer.curves.flattening import indices
from localformer.curves.names import in_turn
from localformer.curves.orders import check_curve
from localformer.errors import UserError, check_choice


class RunEmbed(PatchEmbed):
    """Flattens the pixels along the curve and embeds each run of p * p: [B, 3, H, W] -> [B, N, C].

    It stands in for `PatchEmbed`: run k is returned in the raster place of the curve's k-th cell, so reading
    the tokens along the curve gives the runs in order. The kernel is stored as a patch kernel and read in
    Morton order. On power-of-two sizes Morton runs then equal patches, with the very same weights.
    """

    def __init__(self, curve: str, **patch_embed: Any) -> None:
        super().__init__(**patch_embed)
        if not self.strict_img_size:
            raise UserError("tokens='runs' works at one image size. Drop dynamic_img_size, or use patches.")
        self.curve = curve

    def forward(self, x: Tensor) -> Tensor:
        if tuple(x.shape[-2:]) != self.img_size:
            raise UserError(f"This model reads runs from images of size {self.img_size}, not {x.shape[-2:]}.")
        kernel = curves.flatten(self.proj.weight, "morton")
        runs = F.conv1d(curves.flatten(x, self.curve), kernel, self.proj.bias, stride=kernel.shape[-1])
        return self.norm(curves.fold(runs, self.grid_size, self.curve).flatten(2).mT)

    def set_input_size(self, img_size: object = None, patch_size: object = None) -> None:
        raise UserError("A model with tokens=runs works only at the size that it was trained on.")


def embedding_layer(tokens: str, curve: str) -> Callable[..., PatchEmbed]:
    return partial(RunEmbed, curve) if tokens == "runs" else PatchEmbed


def along_curve(tokens: str, curve: str) -> Callable[..., PatchEmbed]:
    """As `embedding_layer`, for models with no position table: the layer itself emits tokens in curve order."""

    def make(**arguments: object) -> PatchEmbed:
        layer = embedding_layer(tokens, curve)(**arguments)
        check_curve(curve)  # refuses an unknown curve now, not at the first batch
        layer.register_forward_hook(partial(_reorder, curve))
        return layer

    return make


def _reorder(curve: str, layer: PatchEmbed, inputs: object, tokens: Tensor) -> Tensor:
    """[B, N, C] or [B, H, W, C], from raster order to curve order."""
    grid = tokens if tokens.ndim == 4 else tokens.unflatten(1, layer.grid_size)
    order = indices(curve, grid.shape[1], grid.shape[2], False, tokens.device)
    return grid.flatten(1, 2).index_select(1, order).view(tokens.shape)


def in_raster_order(tokens: Tensor, inverse: Tensor, prefix: int = 0) -> Tensor:
    """[B, prefix + N, C] or [B, C, H, W], from curve order to raster order."""
    if tokens.ndim == 4:
        return tokens.flatten(2).index_select(2, inverse).view_as(tokens)
    if tokens.shape[1] != prefix + inverse.shape[0]:  # patch dropout keeps a random few, in no order
        return tokens
    return tokens.index_select(1, torch.cat([torch.arange(prefix, device=inverse.device), prefix + inverse]))


def intermediates_in_raster_order(output: Any, inverse: Tensor, prefix: int = 0) -> Any:
    """Reorder any output of timm's `forward_intermediates`. Only its final tokens begin with the prefix tokens."""
    if isinstance(output, dict):
        output["image_intermediates"] = intermediates_in_raster_order(output["image_intermediates"], inverse)
        if "image_features" in output:
            output["image_features"] = in_raster_order(output["image_features"], inverse, prefix)
        return output
    if isinstance(output, tuple):
        final, layers = output
        return in_raster_order(final, inverse, prefix), intermediates_in_raster_order(layers, inverse)
    if isinstance(output[0], tuple):
        return [(in_raster_order(patches, inverse), prefix_tokens) for patches, prefix_tokens in output]
    return [in_raster_order(patches, inverse) for patches in output]


def only_pools(model: nn.Module, family: type[nn.Module]) -> bool:
    """Whether nothing but the family's own pooling gets the tokens, so that `forward` need not reorder them.

    That saves a copy, and sums the tokens in the order in which stored runs were trained. A subclass, or a
    method that was set on the model, may look at their order.
    """
    is_patched = "forward_features" in model.__dict__ or "forward_head" in model.__dict__
    return type(model) is family and not is_patched and bool(getattr(model, "global_pool", "avg"))


class PoolingClassifier(nn.Module):
    """The end of a network whose features are tokens, [B, N, C]. Its arguments and methods are those of timm's ViT."""

    def __init__(self, num_features: int, global_pool: str, drop_rate: float) -> None:
        super().__init__()
        self.num_features = self.head_hidden_size = num_features
        self.global_pool, self.drop_rate = global_pool, drop_rate
        self.grad_checkpointing = False

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        global_pool = self.global_pool if global_pool is None else global_pool
        if global_pool:  # an empty one keeps all the tokens
            check_choice("global_pool", global_pool, ("avg", "max", "avgmax"))
        self.num_classes, self.global_pool = num_classes, global_pool
        self.head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = global_pool_nlc(x, self.global_pool, num_prefix_tokens=0)
        x = F.dropout(x, self.drop_rate, self.training)
        return x if pre_logits else self.head(x)


Grid = tuple[int, int]


class SequenceConv(nn.Conv1d):
    """The paper's aggregation: a zero-padded depthwise convolution along the sequence."""

    def __init__(self, width: int, kernel: int = 3) -> None:
        super().__init__(width, width, kernel, padding=kernel // 2, groups=width)
        self.centre: tuple[int, ...] = (kernel // 2,)

    def forward(self, tokens: Tensor, grid: Grid | None = None) -> Tensor:
        # Seen as a channels-last image of one row, the tokens need no transposed copy.
        row = tokens[:, None].permute(0, 3, 1, 2)
        # By way of a flat view, so that the gradient has the weight's own strides, as DDP wants.
        weight = self.weight.flatten().view(self.groups, 1, 1, -1)
        mixed = F.conv2d(row, weight, self.bias, padding=(0, *self.centre), groups=self.groups)
        return mixed.permute(0, 2, 3, 1)[:, 0]


class DirectionConv(nn.Module):
    """A control: the same two neighbours in the sequence, weighted by where they lie in the image.

    The six weights of a channel are for the token itself, a neighbour to the left, to the right, above and
    below, and a neighbour that the curve jumps to.
    """

    centre = (0,)

    def __init__(self, width: int, curve: str) -> None:
        super().__init__()
        self.curve, bound = curve, 3**-0.5  # as in a convolution with three taps
        self.weight = nn.Parameter(torch.empty(width, 1, 6).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(width).uniform_(-bound, bound))

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        order = indices(self.curve, *grid, False, tokens.device)
        down, right = (order // grid[1]).diff(), (order % grid[1]).diff()
        taps = self.weight[:, 0].T.to(tokens.dtype)
        following = tokens[:, 1:] * taps[self._direction(down, right)]
        preceding = tokens[:, :-1] * taps[self._direction(-down, -right)]
        own = tokens * taps[0] + self.bias.to(tokens.dtype)
        return own + F.pad(following, (0, 0, 0, 1)) + F.pad(preceding, (0, 0, 1, 0))

    @staticmethod
    def _direction(down: Tensor, right: Tensor) -> Tensor:
        beside = torch.where(down == 0, 1 + (right > 0).long(), 3 + (down > 0).long())
        return torch.where(down.abs() + right.abs() == 1, beside, 5)


class GridConv(nn.Conv2d):
    """A control: an ordinary convolution in 2-D, on which the curve has no effect."""

    def __init__(self, width: int, kernel: int, curve: str) -> None:
        super().__init__(width, width, kernel, padding=kernel // 2, groups=width)
        self.curve, self.centre = curve, (kernel // 2, kernel // 2)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:  # type: ignore[override]
        return curves.flatten(super().forward(curves.fold(tokens.mT, grid, self.curve)), self.curve).mT


def neighbour_conv(width: int, curve: str, options: NeighbourOptions) -> nn.Module:
    if options.taps == "direction":
        return DirectionConv(width, curve)
    if options.taps == "grid":
        return GridConv(width, options.kernel, curve)
    return SequenceConv(width, options.kernel)


def resize_positions(
    table: Tensor, old: Grid, new: Grid, method: str, curve: str, antialias: bool = True
) -> Tensor:
    """[1, prefix + h * w, C] -> [1, prefix + H * W, C], both in raster order. The prefix is untouched.

    "grid" interpolates bicubically in 2-D, as timm does, whatever the curve. "sequence" interpolates
    linearly along the curve, or the first of several. Interpolating the stored table as it lies would give
    zigzag's result always.
    """
    if tuple(old) == tuple(new):
        return table
    prefix, cells = table[:, : -old[0] * old[1]], table[:, -old[0] * old[1] :]
    grid = cells.mT.unflatten(-1, old).to(torch.promote_types(table.dtype, torch.float32))
    if method == "grid":
        grid = F.interpolate(grid, size=new, mode="bicubic", antialias=antialias)
    else:
        curve = in_turn(curve)[0]
        sequence = F.interpolate(curves.flatten(grid, curve), size=new[0] * new[1], mode="linear")
        grid = curves.fold(sequence, new, curve)
    return torch.cat([prefix, grid.flatten(2).mT.to(table.dtype)], dim=1)


def sincos_positions(embedding: PatchEmbed, width: int) -> Tensor:
    """[N, width // 4 * 4] in raster order: sines and cosines of the centre of each token's pixels, in patches.

    A run of pixels gets its true centre too, so the table tells as much under one order as under another.
    """
    (height, breadth), patch = embedding.grid_size, embedding.patch_size
    rows, columns = torch.arange(height * patch[0]) / patch[0], torch.arange(breadth * patch[1]) / patch[1]
    pixels = torch.stack(torch.meshgrid(rows, columns, indexing="ij"))
    if isinstance(embedding, RunEmbed):
        runs = curves.flatten(pixels, embedding.curve).view(2, height * breadth, -1)
        centres = curves.fold(runs.mean(2), embedding.grid_size, embedding.curve)
    else:
        centres = F.avg_pool2d(pixels, patch)
    angles = (centres.flatten(1).T[..., None] * freq_bands(width // 4, temperature=100, step=1)).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def chosen_layers(count: int, indices: int | Sequence[int] | None) -> Sequence[int]:
    """As timm's `forward_intermediates` reads `indices`: a number takes the last few, and None takes all."""
    layers = range(count)
    if isinstance(indices, Sequence):
        return [layers[index] for index in indices]
    return layers[-(indices or 0) :]
