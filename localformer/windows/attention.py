"""Attention in windows along a curve, whose cost grows almost linearly with the image.

Any slice of a Hilbert order is a compact region, so a window is a slice and pooling is a mean over a span of
consecutive tokens. A token attends exactly to its window, and to the rest of the image through one pooled key
and value for each span. `spans.py` chooses the spans and pools them.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from localformer.config.options import check_windows
from localformer.errors import UserError
from localformer.windows.spans import Layout, key_count, plan, pool_spans

GATHERED = 4  # the most keys that one call gathers, as a multiple of the tokens. It keeps the memory linear


def windowed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grid: Sequence[int],
    curve: str = "hilbert",
    *,
    window: int = 256,
    pool: int = 16,
    keys: int | None = None,
    shift: bool = False,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Stands in for `scaled_dot_product_attention` on [B, heads, N, C] tensors whose tokens are in curve order.

    Args:
        grid: the (height, width) of the patches, which are the last height * width tokens. Any tokens before
            them, such as class and register tokens, attend to every token and are attended to by every token.
        curve: the curve along which the patches were flattened.
        window: the tokens in a window.
        pool: the mean number of tokens outside the window for each key. 1 is full attention, 0 is windows alone.
        keys: a fixed number of keys for each window, its own tokens included. It replaces `pool`.
        shift: whether the windows move by half their length. Set it in every second block.
        dropout_p, scale: as in `scaled_dot_product_attention`.
    """
    check_windows(window, pool, keys)
    height, width = map(operator.index, grid)  # so that `torch.compile` makes one graph for each grid
    tokens = height * width
    if query.ndim != 4 or min(grid) < 1 or not tokens <= query.shape[2] == key.shape[2] == value.shape[2]:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise UserError(
            f"On a {height}x{width} grid, query, key and value must be [B, heads, N, C] with one N of at least "
            f"{tokens}, not {shapes}."
        )

    layout = Layout(height, width, curve, query.shape[2] - tokens, 0)
    return Windows(curve, window, pool, keys, shift).attend(query, key, value, layout, dropout_p, scale)


@dataclass(frozen=True)
class Windows:
    """The settings of `windowed_attention`."""

    curve: str
    window: int
    pool: int
    keys: int | None
    shift: bool = False

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout_p: float, scale: float | None
    ) -> Tensor:
        """[B, heads, N, C] -> the same, with the tokens in the order that they came in."""
        batch, heads, _, channels = query.shape
        if key.shape[1] != heads:  # heads that share a key still weigh its spans by their own queries
            key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
        tokens, scale = layout.height * layout.width, channels**-0.5 if scale is None else scale
        window = operator.index(self.window)
        count = operator.index(key_count(tokens, self.window, self.pool, self.keys))
        if count == tokens:
            return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout_p, scale=scale)

        rows = plan(layout, self.curve, window, count, self.shift, query.device)
        q, k, v = (x.flatten(0, 1) for x in (query, key, value))  # [B * heads, N, C]
        masks = rows.mask
        if count > window:
            mean_query = scale * q[:, layout.before : layout.before + tokens].mean(1)[:, :, None]
            k, v, bias = pool_spans(mean_query, k, v, rows.patches, rows.mask)
            masks = _gather(bias, rows.keys).mT
        outputs, step = [], GATHERED * tokens // count
        parts = _gather(q, rows.queries).split(step, 1), rows.keys.split(step), masks.split(step, 1)
        for own, seen, mask in zip(*parts, strict=True):
            mixed = _attend(own, _gather(k, seen), _gather(v, seen), mask, dropout_p, scale)
            outputs.append(mixed.flatten(1, 2).unflatten(0, (batch, heads)))
        if len(rows.extras):
            outputs.append(_attend(query.index_select(2, rows.extras), key, value, None, dropout_p, scale))
        # Tokens come before heads, which is the layout that a model needs next.
        by_token = torch.cat([x.transpose(1, 2) for x in outputs], dim=1)
        return by_token.index_select(1, rows.outputs).transpose(1, 2)


def _gather(table: Tensor, rows: Tensor) -> Tensor:
    """[B, N, C] and [windows, n] -> [B, windows, n, C]. To the fused kernels, a window is a head."""
    return table.index_select(1, rows.flatten()).unflatten(1, rows.shape)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, scale: float) -> Tensor:
    """Attention with a mask of [B, heads, 1, keys], which may need a gradient."""
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and q.requires_grad:
        # The CPU's fused kernel takes two to three times as long for a window's backward pass in bf16.
        with torch.autocast("cpu", enabled=False):
            wide = None if mask is None else mask.float()
            return _attend(q.float(), k.float(), v.float(), wide, dropout_p, scale).bfloat16()
    if mask is None or not mask.requires_grad:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, scale=scale)
    # The gradient of a mask is queries x keys, and the CPU's fused kernel has none. So the mask becomes a channel
    # of the key, which meets a 1 in the query. The fused kernels want a multiple of 8 channels in all three.
    spare = 8 - q.shape[3] % 8
    q, k = F.pad(q * scale, (0, spare), value=1.0), torch.cat([k, F.pad(mask.mT, (0, spare - 1))], dim=3)
    mixed = F.scaled_dot_product_attention(q, k, F.pad(v, (0, spare)), None, dropout_p, scale=1.0)
    return mixed[..., :-spare]
