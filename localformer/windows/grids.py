"""Carrying the grid of each pass to attention layers that see only a sequence.

A forward pass stays on one thread, so the thread keeps its grid. Checkpointing repeats a block later, on any
thread, and gives it nothing but its tokens. So the grid is also kept with the memory of those tokens.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.module_tracker import ModuleTracker

from localformer.errors import UserError

Grid = tuple[int, int]
GridReader = Callable[[Any, Tensor, Tensor], Sequence[int]]  # from an embedding, its input and its output

# By storage, because reentrant checkpointing detaches a tensor. An entry lasts as long as its tokens.
_GRIDS: WeakKeyDictionary[UntypedStorage, Grid] = WeakKeyDictionary()
_TRACKER = ModuleTracker()  # its `is_bw` is torch's public way to ask whether a backward pass is running


class _Running(threading.local):
    grid: Grid | None = None  # of the last images that this thread embedded
    recalled: Grid | None = None  # of the tokens on which a layer is being repeated
    began_again = False  # a checkpoint has repeated the embedding, and no tokens have its grid yet

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model has no pass running."""
        return _Running, ()


class GridCarrier:
    """Hooks that take the grid from the `embedding` of a ViT to its attention `layers`."""

    def __init__(
        self, vit: nn.Module, embedding: nn.Module, read: GridReader, layers: list[nn.Module]
    ) -> None:
        self.read, self.running = read, _Running()
        self.seen: set[Grid] = set()
        self.hooks = [embedding.register_forward_hook(self._begin)]
        for layer in layers:
            self.hooks.append(layer.register_forward_pre_hook(self._recall, with_kwargs=True))
            self.hooks.append(layer.register_forward_hook(self._forget, always_call=True))
        # A block's parts too, since `transformers` repeats a block without its own hooks.
        for block in _blocks(vit, layers):
            self.hooks += [part.register_forward_hook(self._carry) for part in (block, *block.children())]

    def grid(self, patches: int) -> Grid:
        """The grid of the pass that is running or being repeated. Failing that, the only one that fits."""
        own = self.running.recalled if _is_repeat() else self.running.grid
        if own is not None and own[0] * own[1] == patches:
            return own
        fitting = sorted(grid for grid in self.seen.copy() if grid[0] * grid[1] == patches)
        if len(fitting) > 1:
            shapes = " or ".join(f"{height}x{width}" for height, width in fitting)
            raise UserError(
                f"Attention in windows cannot tell whether these tokens are of {shapes} patches. "
                "Checkpoint whole blocks and do not offload their inputs, or give images of one shape."
            )
        if fitting:
            return fitting[0]
        if own is None:
            raise UserError(
                "Attention in windows needs the image's grid. Call the model, not its blocks alone."
            )
        return own  # which the layer refuses, for the number of its tokens

    def _begin(self, embedding: nn.Module, inputs: tuple[Tensor, ...], patches: Tensor) -> None:
        # As plain integers, so that `torch.compile` makes one graph for each grid.
        height, width = map(operator.index, self.read(embedding, inputs[0], patches))
        self.running.grid = height, width
        if not torch.compiler.is_compiling():
            self.seen.add((height, width))
            self.running.began_again = _is_repeat()

    def _carry(self, part: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        """A forward pass marks what a part is given. In a repeat, the mark goes on to what the part makes."""
        if torch.compiler.is_compiling() or not inputs or (given := _storage(inputs[0])) is None:
            return
        is_new = not _is_repeat() or (self.running.began_again and given not in _GRIDS)
        if is_new and self.running.grid is not None:
            _GRIDS[given] = self.running.grid
            self.seen.add(self.running.grid)  # the embedding may have been compiled
        self.running.began_again = False
        if _is_repeat() and given in _GRIDS and (made := _storage(output)) is not None:
            _GRIDS[made] = _GRIDS[given]

    def _recall(self, layer: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        if _is_repeat():
            given = _storage(inputs[0] if inputs else named.get("hidden_states"))
            self.running.recalled = None if given is None else _GRIDS.get(given)

    def _forget(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if _is_repeat():
            self.running.recalled = None


def _is_repeat() -> bool:
    """Whether a checkpoint is repeating a part of a pass. A compiled one has its grid in its graph."""
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def _blocks(vit: nn.Module, layers: list[nn.Module]) -> list[nn.Module]:
    """The members of a list of modules that hold one of `layers`."""
    lists = (module for module in vit.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    return [block for members in lists for block in members if not set(layers).isdisjoint(block.modules())]


def _storage(tokens: Any) -> UntypedStorage | None:
    try:
        return tokens.untyped_storage() if isinstance(tokens, Tensor) else None
    except NotImplementedError:  # under `torch.func`, a tensor has none
        return None
