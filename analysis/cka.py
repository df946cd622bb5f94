"""Figures 8 and 9: CKA among each model's own layers, and against those of other models, such as CNNs."""

from itertools import accumulate, pairwise, product

from drawing.command import drawing, options
from drawing.layers import matching_layers
from drawing.representations import cka_among
from drawing.subjects import open_subjects, sample_batches
from localformer.errors import require
from localformer.measures import MIN_BATCH
from localformer.plotting import figure, wrapped
from localformer.text import write_csv


def main() -> None:
    parser = options(__doc__, "figure8", checkpoints=True, images=True)
    parser.add_argument(
        "--against",
        nargs="*",
        default=["timm:resnet50.a1_in1k"],
        help="timm:NAME or any source; may be empty",
    )
    parser.add_argument(
        "--layers", nargs="+", default=[], help="shell patterns, in place of the stem and each block"
    )
    given = parser.parse_args()
    with drawing(given) as stem:
        batches = sample_batches(given.images, given.batches, given.batch_size, given.seed)
        batches = [batch for batch in batches if len(batch) >= MIN_BATCH]
        require(
            batches,
            f"CKA compares images, and needs at least {MIN_BATCH} in a batch. Give a folder with more.",
        )
        subjects, count = open_subjects([*given.checkpoints, *given.against]), len(set(given.checkpoints))
        matrix, layers = cka_among(
            subjects, matching_layers([each.model for each in subjects], given.layers), batches
        )
        spans = [slice(*ends) for ends in pairwise(accumulate(map(len, layers), initial=0))]
        names = [(each.label, name) for each, own in zip(subjects, layers, strict=True) for name in own]
        rows = [
            (*names[i], *names[j], round(float(matrix[i, j]), 6))
            for i, j in product(range(len(names)), repeat=2)
        ]
        write_csv(stem.with_suffix(".csv"), ("model", "layer", "other_model", "other_layer", "cka"), rows)

        pairs = [(i, i) for i in range(len(subjects))] + list(
            product(range(count), range(count, len(subjects)))
        )
        width = len(pairs) if len(pairs) <= 4 else 3 if len(pairs) <= 6 else 4
        height = -(-len(pairs) // width)
        with figure(stem, size=(0.7 + 2.2 * width, 0.3 + 2.15 * height)) as page:
            panels = [page.add_subplot(height, width, number + 1) for number in range(len(pairs))]
            for axes, (i, j) in zip(panels, pairs, strict=True):
                heat = axes.imshow(
                    matrix.numpy()[spans[i], spans[j]], vmin=0, vmax=1, origin="lower", aspect="auto"
                )
                axes.set_box_aspect(1)
                axes.locator_params(integer=True)
                axes.set_ylabel(wrapped(subjects[i].label, 34), fontsize=7)
                axes.set_xlabel(wrapped(subjects[j].label, 34), fontsize=7)
            page.colorbar(heat, ax=panels, label="CKA", shrink=0.85, pad=0.02)
            page.suptitle(
                f"CKA between layers (0 is the first): {sum(map(len, batches))} images in {len(batches)} batch(es)",
                wrap=True,
            )


if __name__ == "__main__":
    main()
