"""Attention in windows along a curve, whose cost grows almost linearly with the image.

Any slice of a Hilbert order is a compact region, so a window is a slice and pooling is a mean over a run of
consecutive tokens. A token attends exactly to its window, and to the rest of the image through the mean key and
value of each run. The log of the run's length is added to its logit, so that it counts as all of its tokens.
"""

import operator
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from localformer.errors import UserError
from localformer.window_plan import key_count, plan, run_means, window_edges

__all__ = ["windowed_attention"]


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
    check_settings(window, pool, keys)
    height, width = map(operator.index, grid)  # so that `torch.compile` makes one graph for each grid
    tokens = height * width
    if query.ndim != 4 or min(grid) < 1 or not tokens <= query.shape[2] == key.shape[2] == value.shape[2]:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise UserError(
            f"On a {height}x{width} grid, query, key and value must be [B, heads, N, C] with one N of at least "
            f"{tokens}, not {shapes}."
        )

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, bias, dropout_p, scale=scale)

    pooled = pool > 0 or keys is not None
    count = key_count(tokens, window, pool, keys) if pooled else window
    if count >= tokens:
        return attend(query, key, value)

    batch, prefix = query.shape[0], query.shape[2] - tokens
    outputs = [attend(query[:, :, :prefix], key, value).transpose(1, 2)] if prefix else []
    q, k, v = (
        x.transpose(1, 2) for x in (query, key, value)
    )  # [B, N, heads, C]: a token is one row to gather
    if pooled:
        k, v = (torch.cat([x[:, :prefix], *run_means(x[:, prefix:])], dim=1) for x in (k, v))
        places, lengths = plan(curve, height, width, window, count, shift, q.device)  # each [windows, count]
        log_lengths = F.pad(lengths.double().log().to(q.dtype), (prefix, 0))

    # Windows of one length share a call, but only so many that their keys are no more than the tokens.
    groups = list(_groups(window_edges(tokens, window, shift), most=tokens // count))
    queries = q[:, prefix:].split([(last - first) * length for first, last, _, length in groups], dim=1)
    for (first, last, start, length), own in zip(groups, queries, strict=True):
        windows = last - first
        if pooled:
            rows = places[first:last]
            bias = log_lengths[first:last].repeat(batch, 1)[
                :, None, None
            ]  # [B * windows, 1, 1, prefix + count]
        else:
            rows, bias = (
                torch.arange(start, start + windows * length, device=q.device).view(windows, length),
                None,
            )
        rows = torch.cat([torch.arange(prefix, device=q.device).expand(windows, -1), prefix + rows], dim=1)
        gathered = (own, k.index_select(1, rows.flatten()), v.index_select(1, rows.flatten()))
        own, near_k, near_v = (x.unflatten(1, (windows, -1)).flatten(0, 1).transpose(1, 2) for x in gathered)
        mixed = attend(own, near_k, near_v, bias)  # [B * windows, heads, length, C]
        outputs.append(mixed.transpose(1, 2).unflatten(0, (batch, windows)).flatten(1, 2))
    return torch.cat(outputs, dim=1).transpose(1, 2)


def _groups(edges: list[int], most: int) -> Iterator[tuple[int, int, int, int]]:
    """Windows first:last of one length, `most` at a time, as (first, last, their first token, that length)."""
    lengths, first = [end - start for start, end in pairwise(edges)], 0
    for last in range(1, len(lengths) + 1):
        if last == len(lengths) or last - first == most or lengths[last] != lengths[first]:
            yield first, last, edges[first], lengths[first]
            first = last


def check_settings(window: int | None, pool: int, keys: int | None) -> None:
    """A `window` of None stands for full attention."""
    for name, number, least in (("window", window, 1), ("pool", pool, 0), ("keys", keys, 1)):
        if number is None and name != "pool":
            continue
        if not isinstance(number, int) or isinstance(number, bool) or number < least:
            raise UserError(f"{name} must be a whole number of at least {least}, not {number!r}.")
    if keys is not None and window is None:
        raise UserError(f"keys={keys} is the budget of a window. Give window too, such as window=256.")
    if keys is not None and window is not None and keys <= window:
        raise UserError(
            f"keys counts the window's own tokens, so it must be more than window={window}, not {keys}. "
            "For windows alone, drop keys and give pool=0."
        )
