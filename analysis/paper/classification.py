"""Tables 4, 7 and 8."""

from collections.abc import Sequence
from dataclasses import replace

from paper import reported
from paper.arms import (
    DATA,
    MEDIUM_SIZES,
    experiment,
    medium,
    model_name,
    nano,
    on_runs,
    with_fewer_seeds,
)
from paper.layout import Layout, Row, Score, Section, Training, in_twos

COLUMNS = {"top1": "Top-1", "top5": "Top-5"}
PAIR = (("vit", "zigzag"), ("localformer", "hilbert"))
CELLS = (("vit", "zigzag"), ("vit", "hilbert"), ("localformer", "zigzag"), ("localformer", "hilbert"))
SECOND_READING = (
    "Runs are a second interpretation of the paper, which does not say that it did this: the pixels are flattened "
    "along the curve, and each token is a run of them."
)
RERUNS = (
    "For scale: other people's reruns of DeiT-Ti on ImageNet span 71.95 to 72.78 (issues 32 and 40 of DeiT's "
    "repository). That is more than any gain in the paper's Table 4."
)


def _row(
    labels: Sequence[str], arm: Training, name: str | None = None, keys: Sequence[str] = tuple(COLUMNS)
) -> Row:
    paper = reported.of_experiment(name)
    return Row(labels, [Score(arm, key, paper.get(key)) for key in keys])


def _on_runs(section: Section, rows: int) -> Section:
    """The section's first rows under the second reading."""
    changed = [
        Row(
            row.labels,
            [replace(s, arm=on_runs(s.arm)) for s in row.scores if s and isinstance(s.arm, Training)],
        )
        for row in section.rows[:rows]
    ]
    pairs = [pair for pair in section.pairs if max(pair) < rows]
    return replace(
        section, title=f"{section.title}, tokens are runs", rows=changed, pairs=pairs, is_the_papers=False
    )


def table4(scale: str) -> Layout:
    keys = ["parameters", *COLUMNS]
    if scale == "paper":
        sizes = (
            ("t16", "token"),
            ("s14", "average"),
            ("b16_token", "token"),
            ("b16", "average"),
            ("l14", "average"),
        )
        rows = [
            _row(
                (model_name(family, size[:3]), pooling),
                experiment(f"{family}_{size}"),
                f"{family}_{size}",
                keys,
            )
            for size, pooling in sizes
            for family, _ in PAIR
        ]
    elif scale == "medium":
        rows = [
            _row((model_name(family, size), pooling), medium(family, size, curve), None, keys)
            for size, pooling in zip(MEDIUM_SIZES, ("token", "average"), strict=True)
            for family, curve in PAIR
        ]
    else:
        rows = [
            _row((model_name(family, "nano"), "average"), nano(scale, family, curve), None, keys)
            for family, curve in PAIR
        ]
    columns = ["Params (M)", *COLUMNS.values()]
    section = Section(DATA[scale], ["Model", "Pooling"], columns, rows, in_twos(rows))
    return Layout("Table 4: ViT against Localformer", [section], [RERUNS], [reported.quoted(4)])


def table7(scale: str) -> Layout:
    def section(title: str, size: str, control: bool) -> Section:
        rows = []
        for family, curve in (*CELLS, ("localformer", "random")) if control else CELLS:
            name = f"{family}_{size}" + ("" if (family, curve) in PAIR else f"_{curve}")
            labels = (model_name(family, size), curve)
            if size == "nano":
                rows.append(_row(labels, nano(scale, family, curve)))
            elif scale == "medium":
                rows.append(_row(labels, medium(family, size, curve)))
            elif curve == "random":
                rows.append(_row(labels, experiment(f"{family}_{size}", "flatten=random")))
            else:
                rows.append(_row(labels, experiment(name), name))
        pairs = [(1, 0), (2, 0), (3, 0), (3, 2), *([(3, 4)] if control else [])]
        return Section(title, ["Model", "Order"], list(COLUMNS.values()), rows, pairs)

    if scale == "paper":
        sections = [section(DATA["paper"], "b16", False), section(DATA["small"], "t2", True)]
    elif scale == "medium":
        sections = [
            section(f"{DATA[scale]}, {model_name('vit', size)}", size, False) for size in MEDIUM_SIZES
        ]
    else:
        sections = [section(DATA[scale], "nano", True)]
    notes = [
        "The paper's HTS is the hilbert order, and its TA is the token aggregator, which a Localformer has and "
        "a ViT lacks. The random order is our control.",
        "On patches, two ViTs of one seed are the same function under any order, so their difference is "
        "rounding alone. Noise is the spread over seeds.",
    ]
    if scale != "medium":
        sections, notes = [*sections, _on_runs(sections[-1], len(CELLS))], [*notes, SECOND_READING]
    return Layout("Table 7: the order and the aggregator", sections, notes)


def table8(scale: str) -> Layout:
    def pair(label: str, name: str) -> list[Row]:
        names = {"zigzag": name, "hilbert": f"{name}_hilbert"}
        return [_row((label, curve), experiment(each), each) for curve, each in names.items()]

    def nanos(family: str, *curves: str) -> list[Row]:
        arms = [nano(scale, family, curve) for curve in curves]
        return [
            _row((model_name(family, "nano"), curve), arm if family == "fpn_mlp" else with_fewer_seeds(arm))
            for curve, arm in zip(curves, arms, strict=True)
        ]

    def section(title: str, rows: list[Row], pairs: list[tuple[int, int]]) -> Section:
        return Section(title, ["Model", "Order"], list(COLUMNS.values()), rows, pairs)

    if scale == "paper":
        rows = pair("Mixer-B/4", "mixer_b4") + pair("Mixer-B/8", "mixer_b8") + pair("FPN-MLP", "fpn_mlp")
        cifar = section(DATA["small"], rows, in_twos(rows))
        sections = [
            cifar,
            _on_runs(cifar, 4),
            section(DATA["paper"], pair("Swin-S3-T", "swin_s3_t"), [(1, 0)]),
        ]
    else:
        rows = nanos("mixer", "zigzag", "hilbert") + nanos("fpn_mlp", "zigzag", "hilbert", "morton")
        whole = section(
            DATA[scale], rows + nanos("swin", "zigzag", "hilbert"), [(1, 0), (3, 2), (4, 2), (6, 5)]
        )
        sections = [whole, _on_runs(whole, 2)]
    notes = [
        "On patches, another order only relabels a Mixer's weights, so that pair is a null control.",
        "FPN-MLP and the way that a curve enters Swin are our readings (docs/diagnostics.md). The first lines "
        "its branches up under hilbert and morton only, and the second scatters the windows under hilbert.",
        f"{SECOND_READING} FPN-MLP's tokens are single pixels at paper scale, so its rows hold under both readings.",
    ]
    return Layout("Table 8: Mixer, FPN-MLP and Swin", sections, notes)
