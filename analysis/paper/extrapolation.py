"""Table 6."""

from dataclasses import replace

from paper import reported
from paper.arms import DATA, MEDIUM_SIZES, experiment, medium, model_name, nano, with_fewer_seeds
from paper.classification import PAIR
from paper.layout import Evaluation, Layout, Row, Score, Section, Training

TUNED_SIDES = {"s14": 336, "b16": 384}
MEDIUM_SIDE = 336  # S/14's in the paper. It is also 21 patches of 16
NANO_SIDES = {"small": (32, 48, 64), "smoke": (8, 12, 16)}  # trained, tuned, and a further size
NANO_TUNING = ("train.epochs=1", "train.warmup_epochs=0.1", "optimizer.lr=2e-4", "init_recipe=none")
# The length and the rates of a fine-tuning run. ARGS sets those of the runs that it starts from.
TUNING_KEYS = (
    *("train.epochs", "train.warmup_epochs", "optimizer.weight_decay"),
    *("optimizer.lr", "optimizer.warmup_lr", "optimizer.min_lr"),
)


def tuned(family: str, size: str, resize: str = "sequence") -> Training:
    """A fine-tuning run at paper scale."""
    arm = experiment(
        f"{family}_{size}_{TUNED_SIDES[size]}", *(["model.resize=grid"] if resize == "grid" else [])
    )
    return replace(arm, init=experiment(f"{family}_{size}"), protected=TUNING_KEYS)


def table6(scale: str) -> Layout:
    if scale == "paper":
        sections = [_section(scale, size, 224, side) for size, side in TUNED_SIDES.items()]
    elif scale == "medium":
        sections = [_section(scale, size, 224, MEDIUM_SIDE) for size in MEDIUM_SIZES]
    else:
        sections = [_section(scale, "nano", *NANO_SIDES[scale])]
    notes = [
        "The paper says only that it interpolates linearly. We read that as sequence: along the curve. Its figures "
        "stand in those rows. grid is ordinary bicubic resizing in 2-D, the same for every curve.",
        "The ViT resized along hilbert is our control: the same weights, so it shows what the order alone does.",
    ]
    return Layout("Table 6: resolution extrapolation", sections, notes)


def _section(scale: str, size: str, trained: int, *sides: int) -> Section:
    def row(family: str, curve: str, resize: str, along: str) -> Row:
        if scale == "paper":
            base, tuning = experiment(f"{family}_{size}"), tuned(family, size, resize)
        elif scale == "medium":
            base = medium(family, size, curve)
            settings = (f"dataset.image_size={sides[0]}", f"model.resize={resize}", "init_recipe=paper")
            tuning = replace(medium(family, size, curve, *settings), init=base, protected=TUNING_KEYS)
        else:
            base = nano(scale, family, curve)
            more = (f"dataset.image_size={sides[0]}", f"model.resize={resize}", *NANO_TUNING)
            tuning = with_fewer_seeds(
                replace(nano(scale, family, curve, *more), init=base, protected=TUNING_KEYS)
            )
        is_the_papers = scale == "paper" and resize == "sequence" and along == curve
        before, after = (
            reported.of_experiment(f"{family}_{size}{end}" if is_the_papers else None)
            for end in ("", f"_{sides[0]}")
        )
        untuned = Evaluation(base, sides, tuple(dict.fromkeys([curve, "hilbert"])))
        return Row(
            (model_name(family, size), f"sequence, {along}" if resize == "sequence" else resize),
            [
                Score(base, "top1", before.get("top1")),
                Score(tuning, "top1", after.get("top1")) if along == curve else None,
                *(Score(untuned, "top1", after.get("untuned_top1"), (side, resize, along)) for side in sides),
            ],
        )

    rows = [row(family, curve, resize, curve) for resize in ("sequence", "grid") for family, curve in PAIR]
    rows.append(row("vit", "zigzag", "sequence", "hilbert"))
    columns = [f"At {trained}", f"Tuned at {sides[0]}", *(f"Untuned at {side}" for side in sides)]
    title = f"{DATA[scale]}, top-1 of {model_name('vit', size)} and {model_name('localformer', size)}"
    return Section(title, ["Model", "Resized by"], columns, rows, [(1, 0), (3, 2), (4, 0), (3, 1)])
