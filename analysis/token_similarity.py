"""Figure 1: cosine similarity among a model's patch tokens, at four depths.

A plain ViT is shown twice: as it reads its tokens, and with the same numbers displayed in Hilbert order.
That control shows how much of a Localformer's pattern is display order alone.
"""

import numpy as np

from drawing.command import drawing, options
from drawing.representations import token_similarity
from drawing.subjects import open_subjects, sample_batches
from localformer import order
from localformer.files import replacing
from localformer.plotting import figure, wrapped


def main() -> None:
    given = options(__doc__, "figure1", checkpoints=True, images=True).parse_args()
    with drawing(given) as stem:
        batches = sample_batches(given.images, given.batches, given.batch_size, given.seed)
        rows = {}
        for subject in open_subjects(given.checkpoints, vits_only=True):
            layers, grid = token_similarity(subject, batches)
            own, control = subject.model.token_curve, not subject.model.depends_on_order
            for curve in dict.fromkeys([own, "zigzag", "hilbert"] if control else [own]):
                cells = order(curve, *grid)
                shown = f"in its {curve} order" if curve == own else f"control: displayed in {curve} order"
                rows[subject.label, shown] = {
                    name: matrix[cells][:, cells].numpy() for name, matrix in layers.items()
                }
        with replacing(stem.with_suffix(".npz")) as partial:
            arrays = {
                " | ".join([*key, name]): matrix for key, row in rows.items() for name, matrix in row.items()
            }
            np.savez_compressed(partial, allow_pickle=False, **arrays)
        with figure(stem, size=(7.4, 0.3 + 1.7 * len(rows))) as page:
            panels = page.subplots(len(rows), 4, squeeze=False)
            for line, ((label, shown), row) in zip(panels, rows.items(), strict=True):
                for axes, (name, matrix) in zip(line, row.items(), strict=False):
                    heat = axes.imshow(matrix, vmin=0, vmax=1)
                    axes.set(title=name, xticks=[], yticks=[])
                for axes in line[len(row) :]:
                    axes.axis("off")
                line[0].set_ylabel(f"{wrapped(label, 32)}\n{wrapped(shown, 32)}", fontsize=7)
            page.colorbar(
                heat, ax=panels, label="mean cosine similarity", extend="min", shrink=0.8, aspect=30, pad=0.02
            )
            page.suptitle(
                f"Similarity of each patch token to each other one, over {sum(map(len, batches))} image(s)"
            )


if __name__ == "__main__":
    main()
