"""Tables 7 and 8 at SCALE=matched: nanos that train until they are about as accurate as the paper's CIFAR-10 models."""

from paper.arms import DATA, model_name
from paper.classification import COLUMNS, SECOND_READING
from paper.layout import Layout, Row, Score, Section, Training

# The paper's augmentation, the padded crop and the flip, with Muon. Every CPU can emulate bf16, so seeds always pool.
RECIPE = (
    *("dataset=cifar10_folder", "optimizer=muon", "optimizer.weight_decay=0.2", "augment.padding=3"),
    *("train.precision=bf16", "train.eval_every=1950"),
)
# Every arm of a family has the size and the length of its baseline. The warm-up is 3% of the run.
_SHORTER = ("train.epochs=30", "train.warmup_epochs=0.9")
_VIT = (
    *("+model.extra.depth=8", "+model.extra.num_heads=4", "model.sincos_start=true"),
    *("train.epochs=40", "train.warmup_epochs=1.2"),
)
_ON_RUNS = (*_VIT, "model.tokens=runs")
_ON_256_TOKENS = ("model.patch_size=2", "model.sincos_start=true")
SAME_FUNCTION = (
    "On patches, {} along hilbert is the same function as along zigzag, with its weights relabelled. "
    "tests/models/test_symmetry.py shows that, so we do not train it."
)


def _row(family: str, curve: str, settings: tuple[str, ...], seeds: int = 3, label: str | None = None) -> Row:
    arm = Training((f"model={family}_nano", f"flatten={curve}", *RECIPE, *settings), seeds)
    return Row((label or model_name(family, "nano"), curve), [Score(arm, key) for key in COLUMNS])


def _along_both(family: str, settings: tuple[str, ...]) -> list[Row]:
    return [_row(family, curve, settings) for curve in ("zigzag", "hilbert")]


def _section(title: str, rows: list[Row], pairs: list[tuple[int, int]]) -> Section:
    return Section(title, ["Model", "Order"], list(COLUMNS.values()), rows, pairs)


def table7() -> Layout:
    control = "ViT-nano with the aggregator's LayerNorm"
    rows = [
        _row("vit", "zigzag", _VIT, seeds=5),
        _row("localformer", "hilbert", _VIT, seeds=5),
        _row("localformer", "zigzag", _VIT, seeds=5),
        _row("localformer", "zigzag", (*_VIT, "model.kernel=1"), seeds=5, label=control),
    ]
    sections = [
        _section(DATA["small"], rows, [(1, 0), (2, 0), (1, 2), (3, 0), (2, 3)]),
        _section(f"{DATA['small']}, tokens are runs", _along_both("vit", _ON_RUNS), [(1, 0)]),
        _section(
            f"{DATA['small']}, 256 tokens, 4 epochs", _along_both("localformer", _ON_256_TOKENS), [(1, 0)]
        ),
    ]
    notes = [
        "The nanos on 64 tokens have 8 blocks and 4 heads, and train for 40 epochs. Those on the paper's 256 tokens "
        "have the nano's usual size, and their 4 epochs leave them far short of the paper's accuracy.",
        "The row with the aggregator's LayerNorm is our control: a Localformer whose aggregator has a kernel of 1, "
        "and so mixes no tokens.",
        SAME_FUNCTION.format("a ViT"),
        SECOND_READING,
        "Our records of the Localformer along zigzag, and of the ViT on runs along zigzag, end more than one point "
        "short of the paper's. We tried only the recipe and the size that were chosen for the ViT on patches.",
    ]
    return Layout("Table 7: the order and the aggregator", sections, notes)


def table8() -> Layout:
    rows = [*_along_both("fpn_mlp", _SHORTER), _row("mixer", "zigzag", _SHORTER)]
    notes = [
        SAME_FUNCTION.format("a Mixer"),
        "FPN-MLP is our interpretation (docs/diagnostics.md). Its branches line up under hilbert, not under zigzag.",
        "Our records of both baselines end more than one point short of the paper's. We tried one recipe and one "
        "size for each, which were chosen on held-out images.",
    ]
    return Layout("Table 8: Mixer and FPN-MLP", [_section(DATA["small"], rows, [(1, 0)])], notes)


LAYOUTS = {"table7": table7, "table8": table8}
