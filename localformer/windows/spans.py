"""Which keys each window gets, single tokens near it and longer spans further away, and pooling those spans.

A span is 1, 2, 4, ... consecutive tokens along the curve, and starts at a multiple of its length. Spans are
numbered as `all_spans` lists them. Trained weights depend on this choice, so it must never change.

A span's mean is weighted by the attention that the image's mean query pays to its tokens, and the entropy of
those weights is its bias. For that query the result is exact. With equal weights it is the plain mean, and the
entropy is the log of the span's length.

The work goes in stages. The first cuts the tokens into groups of 16, and pools all 15 spans of each group with
one masked softmax and one product. Each later stage does the same to the whole groups of the stage before.
"""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from localformer.curves.orders import cached_order


def window_edges(tokens: int, window: int, shift: bool) -> list[int]:
    """Window i is the slice edges[i]:edges[i + 1]. With `shift`, the first is half a window."""
    first = window // 2 if shift and window > 1 else window
    return [0, *range(first, tokens, window), tokens]


def key_count(tokens: int, window: int, pool: int, keys: int | None) -> int:
    """The keys of one window, its own tokens included."""
    if keys is None and pool == 0:
        return min(tokens, window)
    # Covering the sequence can take one span of each length before the window, and two after it.
    least = min(tokens, window + 3 * tokens.bit_length())
    if keys is not None and keys < least and not torch.compiler.is_compiling():
        warnings.warn(
            f"keys={keys} cannot cover {tokens:,} tokens, so each window gets {least}.", stacklevel=1
        )
    wanted = window + (tokens - window + pool - 1) // pool if keys is None else keys
    return min(tokens, max(wanted, least))


def all_spans(tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The first token and the length of every span: those of 1 token, then of 2, of 4, and so on."""
    lengths = 2 ** np.arange(tokens.bit_length())
    starts = [np.arange(tokens // length) * length for length in lengths]
    return np.concatenate(starts), lengths.repeat(tokens // lengths)


def choose_spans(order: np.ndarray, width: int, edges: list[int], keys: int) -> np.ndarray:
    """[windows, keys]: the spans through which each window sees the grid that `order` flattens.

    Start from the longest spans, and halve the one with the greatest total nearness until there are `keys`.
    A token's nearness is 1 / (1 + distance)^1.5, from the box around the window, and infinite in the window.
    """
    tokens, height = len(order), len(order) // width
    apart = 1 + np.sqrt(np.arange(height)[:, None] ** 2 + np.arange(width) ** 2)
    by_offset = 1 / (apart * np.sqrt(apart))  # unlike a power, it rounds alike on all machines
    tree, chosen = _Tree(tokens), np.empty((len(edges) - 1, keys), np.int64)
    by_row_offset, by_cell = np.empty((2, height, width))
    for window, (start, end) in enumerate(pairwise(edges)):
        rows, columns = np.divmod(order[start:end], width)
        by_offset.take(_gaps(columns, width), 1, by_row_offset, "clip")  # in this mode, NumPy makes no copy
        by_row_offset.take(_gaps(rows, height), 0, by_cell, "clip").take(order, None, tree.levels[0], "clip")
        tree.levels[0][start:end] = np.inf
        chosen[window] = tree.cover(keys)
    return chosen


def _gaps(inside: np.ndarray, side: int) -> np.ndarray:
    """How far each place along an axis lies outside the range of `inside`."""
    places = np.arange(side)
    return abs(places - places.clip(inside.min(), inside.max()))


class _Tree:
    """All spans of a sequence, each the parent of its two halves."""

    def __init__(self, tokens: int) -> None:
        starts, lengths = all_spans(tokens)
        firsts = np.flatnonzero(starts == 0)
        self.totals = np.empty(len(starts))
        self.levels = np.split(self.totals, firsts[1:])  # views, one for each length
        self.first_half = firsts[np.log2(lengths).astype(int) - 1] + 2 * starts // lengths
        self.longest = np.flatnonzero((starts // (2 * lengths) + 1) * 2 * lengths > tokens)  # no parent
        self.least = 0.0  # the least total that the last cover halved

    def cover(self, keys: int) -> np.ndarray:
        """The spans to keep, given the nearness of the tokens in `levels[0]`."""
        for halves, level in pairwise(self.levels):
            np.add(halves[: 2 * len(level) : 2], halves[1::2], out=level)
        # A span's total is greater than that of its halves, so the greatest totals are all that are ever halved.
        halved = self._greatest(keys - len(self.longest))
        halves = self.first_half[halved]
        reached = np.concatenate([self.longest, halves, halves + 1])
        return reached[~np.isin(reached, halved, kind="table")]

    def _greatest(self, count: int) -> np.ndarray:
        """The `count` spans of two or more tokens with the greatest totals. Among equals, the first ones."""
        tokens = len(self.levels[0])
        for bound in (0.8 * self.least, 0):  # a window is like the one before, so few spans need ranking
            if len(spans := tokens + np.flatnonzero(self.totals[tokens:] >= bound)) >= count:
                break
        totals = self.totals[spans]
        self.least = np.partition(totals, -count)[-count]
        above = spans[totals > self.least]
        return np.concatenate([above, spans[totals == self.least][: count - len(above)]])


FIRST_GROUP, LATER_GROUP = 16, 256  # a stage's weights are its items times its group, so none exceeds 16 N


def stages(tokens: int) -> Iterator[tuple[int, int, int]]:
    """For each stage: the tokens in an item, the items in a group, and the groups. The last may be padded."""
    length, most = 1, FIRST_GROUP
    while (items := tokens // length) > 1:
        group = min(most, 2 ** (items.bit_length() - 1))
        yield length, group, -(-items // group)
        length, most = length * group, LATER_GROUP


def span_mask() -> np.ndarray:
    """[256, 256]: row i is 0 on the span whose middle lies after item i. Its corners serve smaller groups."""
    items = np.arange(LATER_GROUP)
    middle = items[:, None] + 1
    half = middle & -middle
    return np.where((middle - half <= items) & (items < middle + half), 0, -np.inf).astype(np.float32)


def pooled_rows(starts: np.ndarray, lengths: np.ndarray, tokens: int) -> np.ndarray:
    """Where `pool_spans` puts each span of two or more tokens."""
    rows, first = np.zeros_like(starts), 0
    for length, group, groups in stages(tokens):
        middle = (starts + lengths // 2) // length
        rows = np.where(lengths > length, first + middle - middle // group - 1, rows)
        first += groups * (group - 1)
    return rows


def pool_spans(
    mean_query: Tensor, key: Tensor, value: Tensor, patches: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """[B, N, C] -> the keys, values and biases, [B, about 2 N, C or 1], of the tokens and then of the spans.

    `mean_query` is [B, C, 1], and already scaled. `patches` are the indices of the patches, in curve order.
    """
    keys, values = [key], [value]
    totals: list[Tensor] = []
    k, v = key.index_select(1, patches), value.index_select(1, patches)
    total = k @ mean_query  # the log of the attention that an item gets
    for _, group, groups in stages(len(patches)):
        k, v, total = (_grouped(x, groups, group) for x in (k, v, total))
        logits = total.mT + mask[: group - 1, :group]  # [B, groups, spans, items]
        weights = logits.softmax(3).to(k.dtype)
        k, v, total = weights @ k, weights @ v, logits.logsumexp(3, keepdim=True)
        for table, pooled in ((keys, k), (values, v), (totals, total)):
            table.append(pooled.flatten(1, 2))
        k, v, total = (x[:, :, group // 2 - 1] for x in (k, v, total))  # each whole group
    table_of_keys, tokens = torch.cat(keys, dim=1), key.shape[1]
    entropy = torch.cat(totals, dim=1) - table_of_keys[:, tokens:] @ mean_query
    return table_of_keys, torch.cat(values, dim=1), F.pad(entropy.to(key.dtype), (0, 0, tokens, 0))


def _grouped(x: Tensor, groups: int, group: int) -> Tensor:
    """[B, items, C] -> [B, groups, group, C]. It is padded or cut: only whole spans are ever used."""
    spare = groups * group - x.shape[1]
    return (F.pad(x, (0, 0, 0, spare)) if spare else x).unflatten(1, (groups, group))


CPU = torch.device("cpu")


class Layout(NamedTuple):
    """Where the patches lie in a sequence. The tokens around them are class, register or detection tokens."""

    height: int
    width: int
    curve: str  # the order of the patches: zigzag in timm and transformers
    before: int
    after: int


class Plan(NamedTuple):
    patches: Tensor  # [height * width]: their indices in the sequence, along the windows' curve
    extras: Tensor  # [before + after]: the indices of the other tokens
    queries: Tensor  # [windows, window]: each window's indices. A short window repeats its last
    # [windows, extras + keys]: rows of the tables of `pool_spans`, which begin with the sequence.
    keys: Tensor
    mask: Tensor  # `span_mask`, or for windows alone [1, windows, 1, extras + keys], false on the repeats
    outputs: Tensor  # [N]: each token's index among the outputs of `queries` and then of `extras`


def plan(layout: Layout, curve: str, window: int, keys: int, shift: bool, device: torch.device) -> Plan:
    """With `keys` equal to `window`, nothing is pooled. The tensors are shared, so they must not be changed."""
    arguments = *layout, curve, window, keys, shift, device
    # An exported graph needs the plan as a constant. In torch 2.11, `is_exporting` is also true under Dynamo.
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        return _untraced(*arguments)
    return Plan(*_operator(*arguments)) if torch.compiler.is_compiling() else _find(*arguments)


def _find(
    height: int, width: int, lying: str, before: int, after: int, curve: str, *settings: object
) -> Plan:
    # A tensor is hashed by its identity, so a curve that was defined anew gets a new plan.
    order = cached_order(curve, (height, width), False, CPU)
    places = cached_order(lying, (height, width), True, CPU)
    return _make(order, places, width, before, after, *settings)


def _untraced(*arguments: Any) -> Plan:
    """Compute the plan in another thread, where it is not traced."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_find, *arguments).result()


# As an operator, the planning is opaque to `torch.compile`.
_operator = torch.library.custom_op(
    "localformer::window_plan",
    lambda *arguments: [x.clone() for x in _find(*arguments)],
    mutates_args=(),
    schema="(int height, int width, str lying, int before, int after, str curve, int window, int keys, "
    "bool shift, Device device) -> Tensor[]",
)
_operator.register_fake(
    lambda *arguments: [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in _untraced(*arguments)]
)


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a tensor made in inference mode could not serve a later backward pass
def _make(
    order: Tensor,
    places: Tensor,
    width: int,
    before: int,
    after: int,
    window: int,
    keys: int,
    shift: bool,
    device: torch.device,
) -> Plan:
    tokens, length = len(order), before + len(order) + after
    patches = before + places.numpy()[order.numpy()]
    extras = np.r_[:before, before + tokens : length]
    edges = window_edges(tokens, window, shift)
    slots, ends = np.array(edges)[:-1, None] + np.arange(window), np.array(edges)[1:, None]
    queries, filled = patches[np.minimum(slots, ends - 1)], slots < ends
    outputs = np.empty(length, np.int64)
    outputs[patches], outputs[extras] = np.flatnonzero(filled), filled.size + np.arange(len(extras))
    if keys == window:
        rows, mask = queries, np.pad(filled, ((0, 0), (len(extras), 0)), constant_values=True)[None, :, None]
    else:
        row_of_span = length + pooled_rows(*all_spans(tokens), tokens)
        row_of_span[:tokens] = patches
        rows, mask = row_of_span[choose_spans(order.numpy(), width, edges, keys)], span_mask()
    rows = np.hstack([np.tile(extras, (len(rows), 1)), rows])
    return Plan(*(torch.as_tensor(x, device=device) for x in (patches, extras, queries, rows, mask, outputs)))
