"""The numbers behind Figures 1, 8, 9 and 10."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from drawing.layers import read_layers
from drawing.subjects import Subject
from localformer import curves
from localformer.errors import UserError
from localformer.measures import Cka, gram
from localformer.models.layers import resize_positions


def token_similarity(
    subject: Subject, batches: Sequence[Sequence[Path]]
) -> tuple[dict[str, Tensor], tuple[int, int]]:
    """The mean [N, N] among patch tokens at the four depths of Figure 1, in raster order, and their grid."""
    model = subject.model
    depth, grid = len(model.blocks), model.patch_embed.dynamic_feat_size(subject.saved.preprocessing.shape)
    blocks = dict.fromkeys(
        min(max(i, 0), depth - 1) for i in (1 if depth > 4 else 0, depth // 2 - 1, depth - 1)
    )
    layers = ["patch_embed", *(f"blocks.{i}" for i in blocks)]

    def reduce(name: str, tokens: Tensor) -> Tensor:
        if name == "patch_embed":  # not yet read along the curve
            return cosine_similarities(tokens.flatten(1, -2)).sum(0).cpu()
        rows = curves.fold(tokens[:, model.num_prefix_tokens :].mT, grid, model.token_curve).flatten(2).mT
        return cosine_similarities(rows).sum(0).cpu()

    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(grid[0] * grid[1], grid[0] * grid[1]))
    for paths in tqdm(batches, unit="batch", disable=None):
        for name, summed in read_layers(model, subject.inputs(paths), layers, reduce).items():
            totals[name] += summed / sum(map(len, batches))
    return dict(totals), grid


def cka_among(
    subjects: Sequence[Subject], layers: Sequence[Sequence[str]], batches: Sequence[Sequence[Path]]
) -> tuple[Tensor, list[list[str]]]:
    """One matrix over every layer of every model, and each model's layers in the order of its rows."""
    cka, ran = Cka(), list[list[str]]()
    for paths in tqdm(batches, unit="batch", disable=None):
        grams = [
            read_layers(each.model, each.inputs(paths), own, lambda _, output: gram(output))
            for each, own in zip(subjects, layers, strict=True)
        ]
        ran = [list(own) for own in grams]
        cka.add(
            {
                f"{name} of {each.label}": own[name]
                for each, own in zip(subjects, grams, strict=True)
                for name in own
            }
        )
    return cka.matrix(), ran


@torch.no_grad()
def position_similarity(subject: Subject, side: int | None) -> dict[str, Tensor]:
    """[h, w, h, w] for the trained table, then for it resized to images of `side` pixels in each way.

    By default that is the paper's 24x24 grid, or one half as large again if the table is not smaller.
    """
    model = subject.model
    old, patch = model.patch_embed.grid_size, model.patch_size
    if side is not None and (side % patch or not 1 <= side // patch <= 96):
        raise UserError(f"--size must be a multiple of {subject.label}'s patch, {patch}, up to {96 * patch}.")
    new = (side // patch if side else 24 if 12 <= old[0] < 24 else old[0] * 3 // 2,) * 2
    tables = {"as trained": (model.pos_embed, old)}
    along = dict.fromkeys([model.token_curve, *(() if model.depends_on_order else ("zigzag", "hilbert"))])
    for method, curve in (*(("sequence", curve) for curve in along), ("grid", model.token_curve)):
        table = resize_positions(model.pos_embed, old, new, method, curve, model.antialias)
        tables[f"sequence, {curve}" if method == "sequence" else method] = table, new
    return {
        name: cosine_similarities(table[0, -grid[0] * grid[1] :]).view(*grid, *grid).cpu()
        for name, (table, grid) in tables.items()
    }


def cosine_similarities(tokens: Tensor) -> Tensor:
    """[..., N, C] -> [..., N, N]."""
    unit = F.normalize(tokens.float(), dim=-1)
    return unit @ unit.mT
