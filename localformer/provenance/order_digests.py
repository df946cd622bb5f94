"""Digests of the orders that a run used. A name is not enough: a curve's function or input files may change."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING

from localformer.curves.names import shuffle_seed, split_name
from localformer.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Orders = dict[str, str]  # the digest of each order, by its curve and its grid, as in "hilbert 14x14"


@contextmanager
def recording_orders() -> Iterator[Orders]:
    """Yields the orders that have been read within the block so far."""
    from localformer.curves import orders

    found: Orders = {}

    def note(curve: str, size: tuple[int, ...], order: "Tensor") -> None:
        # A one-cell grid has only one order, and a shuffle is fully determined by the seed in its name.
        if prod(size) > 1 and shuffle_seed(split_name(curve).base) is None:
            found[f"{curve} {orders.size_text(size)}"] = _digest(order)

    orders.cached_order.cache_clear()
    orders.LISTENERS.append(note)
    try:
        yield found
    finally:
        orders.LISTENERS.remove(note)


def changed_orders(recorded: Orders) -> Orders:
    """Today's digests of those orders that are no longer as recorded. The user's modules must be imported."""
    from localformer.curves.orders import compute_order

    def today(key: str) -> str:
        curve, _, size = key.partition(" ")
        try:
            return _digest(compute_order(curve, tuple(map(int, size.split("x")))))
        except UserError:  # the curve is gone, or no longer gives an order
            return ""

    return {key: digest for key in recorded if (digest := today(key)) != recorded[key]}


def _digest(order: "Tensor") -> str:
    return hashlib.sha256(order.contiguous().numpy().data).hexdigest()[:12]
