"""What an attention layer of another library calls, in place of full attention."""

from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from torch import Tensor, nn

from localformer.errors import UserError
from localformer.windows.attention import Windows
from localformer.windows.grids import GridCarrier, GridReader
from localformer.windows.plan import Layout

MASKED = "masks its attention or adds a bias to it"


class Vit(NamedTuple):
    """The parts of a vision transformer that windows need."""

    embedding: nn.Module  # which makes the patches
    read_grid: GridReader
    layers: list[nn.Module]  # which attend over them
    sequence: tuple[str, int, int]  # the last three of `Layout`


@dataclass(frozen=True)
class WindowedLayer:
    name: str  # of the ViT's class
    windows: Windows
    carrier: GridCarrier
    sequence: tuple[str, int, int]  # the last three of `Layout`

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """The arguments are those of `scaled_dot_product_attention`."""
        curve, before, after = self.sequence
        extras = before + after
        height, width = self.carrier.grid(key.shape[-2] - extras)
        if attn_mask is not None or is_causal:
            self.refuse(MASKED)
        if query.ndim != 4 or not query.shape[2] == key.shape[2] == height * width + extras:
            self.refuse(
                f"attends over {key.shape[-2]} tokens, not over its {height}x{width} patches and "
                f"{extras} other tokens"
            )
        layout = Layout(height, width, curve, before, after)
        return self.windows.attend(query, key, value, layout, dropout_p, scale)

    def refuse(self, fault: str) -> NoReturn:
        raise UserError(f"{self.name} {fault}, so it cannot take windows. Call localformer.windows.disable.")
