"""The block of a scan: Mamba-2 from `transformers`, along one or several curves."""

import inspect
import sys
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch.nn.functional as F
from timm.layers import DropPath, Mlp
from torch import Tensor, nn

from localformer import curves
from localformer.config.options import Arguments
from localformer.curves.orders import check_curve
from localformer.errors import UserError
from localformer.models.layers import DirectionConv

if TYPE_CHECKING:
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

Order = str | Tensor


def _mamba(width: int, num_heads: int, state_size: int, kernel: int) -> "Mamba2Mixer":
    try:
        from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer
    except ImportError as error:
        raise UserError(
            f"A scan needs an extra ({error}). Run pip install -e '.[scan]' in the checkout."
        ) from error
    if width % num_heads:
        raise UserError(f"A scan's width must be a multiple of its {num_heads} heads, not {width}.")
    sizes: Arguments = {"num_heads": num_heads, "head_dim": width // num_heads, "state_size": state_size}
    config = Mamba2Config(
        hidden_size=width,
        expand=1,
        n_groups=1,
        num_hidden_layers=1,
        conv_kernel=kernel,
        chunk_size=16,
        **sizes,
    )
    return Mamba2Mixer(config, layer_idx=0)


def _chunk_size(tokens: int) -> int:
    """The chunk size does not change the output. Without the fused kernels, each chunk is compared with every other, so
    a long sequence needs longer chunks to keep its cost in proportion. An export of free size takes the longest.
    """
    if torch.compiler.is_exporting() and isinstance(tokens, torch.SymInt):
        return 64
    return 16 if tokens <= 1024 else 32 if tokens <= 4096 else 64


def _scanned(mamba: "Mamba2Mixer", tokens: Tensor) -> Tensor:
    """[B, N, C] -> [B, N, C]."""
    device, length = tokens.device.type, tokens.shape[1]
    if torch.compiler.is_exporting() and isinstance(length, torch.SymInt):
        # The layer branches on whether its last chunk is full, and an export would freeze that branch.
        # So we fill the chunk ourselves. A token never affects the ones before it.
        chunks = (length + mamba.chunk_size - 1) // mamba.chunk_size
        tokens = F.pad(tokens, (0, 0, 0, chunks * mamba.chunk_size - length))
        return _called(mamba, tokens).index_select(1, torch.arange(length, device=tokens.device))
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    if is_autocast and torch.get_autocast_dtype(device) == torch.half:
        with torch.autocast(device, enabled=False):  # the recurrence's sums overflow the range of fp16
            return _called(mamba, tokens.to(mamba.in_proj.weight.dtype))
    return _called(mamba, tokens)


def _called(mamba: "Mamba2Mixer", tokens: Tensor) -> Tensor:
    if "causal_conv1d" in sys.modules and not _fits_fused_convolution(mamba):
        # `transformers` would call that package's kernels on CUDA, and has no switch for a single layer.
        replaced: Arguments = {
            "causal_conv1d_forward": _causal_convolution,
            "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
        }
        with mock.patch.multiple(sys.modules[type(mamba).__module__], **replaced):
            return mamba(tokens)
    # The layer's wrapper chooses among kernels from the hub, which we do not use. It also assigns a variable.
    if torch.compiler.is_dynamo_compiling():
        return inspect.unwrap(type(mamba).forward)(mamba, tokens)
    return mamba(tokens)


def _fits_fused_convolution(mamba: "Mamba2Mixer") -> bool:
    """causal-conv1d takes 2 to 4 taps. Its channels, and those of the projection that they lie in, come in eights."""
    convolution, projected = mamba.conv1d, mamba.in_proj.out_features
    return 2 <= convolution.kernel_size[0] <= 4 and convolution.in_channels % 8 == projected % 8 == 0


def _causal_convolution(convolution: nn.Conv1d, tokens: Tensor, *_: object, **__: object) -> Tensor:
    return F.silu(convolution(tokens)[..., : tokens.shape[-1]])


class FrameConv(nn.Conv2d):
    """A 3x3 depthwise convolution of [B, H, W, C], or of each frame of [B, D, H, W, C]."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1, groups=width)

    def forward(self, cells: Tensor) -> Tensor:
        frames = cells.flatten(0, -4).permute(0, 3, 1, 2)
        return super().forward(frames).permute(0, 2, 3, 1).reshape(cells.shape)


class GatedConv(nn.Module):
    """The control that reads no order: Mamba-2's projections, gate and norm, around a 3x3 convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, 2 * width, bias=False)
        self.conv = FrameConv(width)
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.out_proj = nn.Linear(width, width, bias=False)

    def forward(self, cells: Tensor) -> Tensor:
        gate, values = self.in_proj(cells).chunk(2, dim=-1)
        gated = F.silu(self.conv(values)).float() * F.silu(gate.float())  # in fp32, as in Mamba-2
        return self.out_proj(self.norm(gated.to(self.norm.weight.dtype)))


class ScanBlock(nn.Module):
    """A convolution on the grid, a scan along each curve, and an MLP, each with a residual.

    It maps [B, C, H, W] or [B, C, D, H, W] to the same shape, at any size. In a scan, a cell sees only the cells
    before it. So also give the curve's `_reversed` variant, either to this block or to a later one.

    Args:
        width: C.
        curve: the name of any curve, or a list of names. Each gets a scan of its own, and the block takes their mean.
        state_size: the numbers that a scan keeps for each channel.
        grid_conv, scan, kernel, by_direction: as in `ScanOptions`.
    """

    def __init__(
        self,
        width: int,
        curve: str | Sequence[str] = "zigzag",
        *,
        num_heads: int = 8,
        state_size: int = 64,
        mlp_ratio: float = 4,
        drop_path: float = 0.0,
        grid_conv: bool = True,
        scan: bool = True,
        kernel: int = 4,
        by_direction: bool = False,
    ) -> None:
        super().__init__()
        self.width, self.curve = width, curve
        names = self._curves()
        if not names or (by_direction and len(names) > 1):
            raise UserError(f"Give {'one curve with by_direction' if names else 'a curve'}, not {names}.")
        for name in names:
            check_curve(name)  # refuses an unknown curve now, not at the first batch
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        scans = [_mamba(width, num_heads, state_size, kernel) for _ in names if scan]
        self.scan, self.other_scans = scans[0] if scan else None, nn.ModuleList(scans[1:])
        self.gated_conv = None if scan else GatedConv(width)
        # `transformers` has now imported these packages if it could, and on CUDA it calls their fused kernels.
        has_scan, has_convolution = (scan and name in sys.modules for name in ("mamba_ssm", "causal_conv1d"))
        self.is_compilable = not (has_scan or has_convolution)  # pytorch#146129, state-spaces/mamba#740
        self.lacks_convolution = has_scan and not has_convolution
        self.mlp = Mlp(width, int(width * mlp_ratio))
        self.drop_path = DropPath(drop_path)
        self.grid_conv = FrameConv(width) if grid_conv else None
        self.neighbours = DirectionConv(width, names[0]) if by_direction else None
        if self.neighbours is not None:  # it adds nothing at first
            nn.init.zeros_(self.neighbours.weight)
            nn.init.zeros_(self.neighbours.bias)

    def _curves(self) -> list[str]:
        return [self.curve] if isinstance(self.curve, str) else list(self.curve)

    def _scans(self) -> list[Any]:
        return [] if self.scan is None else [self.scan, *self.other_scans]

    def fit_chunks(self, maps: Tensor) -> None:
        """Call this before a checkpoint of the block, since `torch.compile` allows no assignment inside one."""
        size = _chunk_size(prod(maps.shape[2:]))
        for mamba in self._scans():
            if mamba.chunk_size != size:
                mamba.chunk_size = size

    def forward(self, maps: Tensor, order: Order | Sequence[Order] | None = None) -> Tensor:
        """`order` replaces the curve. It is a curve's name, or [N], or [B, N] with an order for each image, or a list
        of those with one for each curve.
        """
        is_list = isinstance(order, list | tuple) and all(
            isinstance(each, str) or hasattr(each, "shape") for each in order
        )
        orders: Any = self._curves() if order is None else order if is_list else [order]
        self._check(maps, len(orders), has_own_order=order is not None)
        self.fit_chunks(maps)
        cells = maps.movedim(1, -1)
        if self.grid_conv is not None:
            cells = cells + self.grid_conv(cells)
        cells = cells + self.drop_path(self._mixed(self.norm1(cells), orders))
        cells = cells + self.drop_path(self.mlp(self.norm2(cells)))
        return cells.movedim(-1, 1)

    def _mixed(self, cells: Tensor, orders: Sequence[Order]) -> Tensor:
        """[B, ..., C] -> [B, ..., C]."""
        if self.gated_conv is not None:
            return self.gated_conv(cells)
        grid, dims, results = cells.shape[1:-1], range(1, cells.ndim - 1), []
        for mamba, order in zip(self._scans(), orders, strict=True):
            tokens = curves.flatten(cells, order, dims=tuple(dims))  # [B, N, C]
            if self.neighbours is not None:
                tokens = tokens + self.neighbours(tokens, grid)
            results.append(curves.fold(_scanned(mamba, tokens), grid, order, dim=1))
        return results[0] if len(results) == 1 else torch.stack(results).mean(0)

    def _check(self, maps: Tensor, orders: int, has_own_order: bool) -> None:
        if maps.ndim not in (4, 5) or maps.shape[1] != self.width:
            raise UserError(
                f"This block takes [B, {self.width}, H, W] or [B, {self.width}, D, H, W], not {list(maps.shape)}."
            )
        if orders != (count := len(self._curves())):
            raise UserError(f"This block has {count} curve(s), and got {orders} order(s). Give one for each.")
        if self.neighbours is not None and (has_own_order or maps.ndim == 5):
            raise UserError(
                "by_direction reads an image along the block's own curve. Build the block without it."
            )
        if self.lacks_convolution and self.training and maps.is_cuda:
            raise UserError(
                "mamba-ssm is installed, and its kernel for training needs causal-conv1d, which could not be "
                "imported. Install causal-conv1d, or uninstall mamba-ssm."
            )
