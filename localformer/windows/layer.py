"""One attention layer in windows, and what the two libraries' ViTs have in common."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from localformer.errors import UserError
from localformer.windows.attention import Windows
from localformer.windows.spans import Layout

Grid = tuple[int, int]
MASKED = "masks its attention or adds a bias to it"


class Tokens(NamedTuple):
    """How a ViT lays out its sequence."""

    curve: str  # along which its patches lie
    before: int  # the other tokens before the patches, and after them
    after: int


@dataclass(frozen=True)
class WindowedLayer:
    name: str  # of the ViT's class
    windows: Windows
    tokens: Tokens

    def __call__(
        self,
        grid: Grid,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """After `grid`, the arguments are those of `scaled_dot_product_attention`."""
        (height, width), (curve, before, after) = map(operator.index, grid), self.tokens
        if attn_mask is not None or is_causal:
            self.refuse(MASKED)
        if query.ndim != 4 or not query.shape[2] == key.shape[2] == height * width + before + after:
            self.refuse(
                f"attends over {key.shape[-2]} tokens, not over its {height}x{width} patches and "
                f"{before + after} other tokens"
            )
        layout = Layout(height, width, curve, before, after)
        return self.windows.attend(query, key, value, layout, dropout_p, scale)

    def refuse(self, fault: str) -> NoReturn:
        raise UserError(
            f"{self.name} {fault}, so it cannot take windows. Call localformer.windows.disable, or drop window."
        )


class Change:
    """What `enable` did to one ViT, so that `disable` can undo it."""

    def __init__(self) -> None:
        self.attributes: list[tuple[nn.Module, list[str], dict[str, object]]] = []
        self.hooks: list[RemovableHandle] = []

    def set(self, module: nn.Module, **attributes: object) -> None:
        replaced = {name: value for name, value in vars(module).items() if name in attributes}
        self.attributes.append((module, list(attributes), replaced))
        vars(module).update(attributes)

    def undo(self) -> None:
        for hook in self.hooks:
            hook.remove()
        for module, names, replaced in reversed(self.attributes):
            for name in names:
                del vars(module)[name]
            vars(module).update(replaced)


class Vit(NamedTuple):
    """The parts of a vision transformer that windows need."""

    layers: list[nn.Module]  # which attend over the patches
    tokens: Tokens
    install: Callable[[Change, nn.Module, WindowedLayer], None]  # makes one of the layers call its windows
    pass_grid: Callable[[Change], None]  # makes the ViT give its grid to the layers
