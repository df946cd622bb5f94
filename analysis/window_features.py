"""A large image, its windows, and its patch features by full attention, windows and tiles."""

import os
import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # for benchmarks/

from benchmarks.windows.arms import FULL, TILES, Arm, centre, extractor_for
from benchmarks.windows.measures import cosine
from drawing.command import drawing, options
from localformer import fold, order
from localformer.config.options import check_windows
from localformer.data.decoding import read_image
from localformer.errors import require
from localformer.plotting import figure
from localformer.tools.features import colours
from localformer.windows.spans import all_spans, choose_spans, key_count, window_edges

AERIAL = Path(os.environ.get("LOCALFORMER_DATA") or "data") / "aerial/Tile 8/images/image_part_001.jpg"
CREDIT = "Image: Dubai, by the Mohammed Bin Rashid Space Centre, published by Humans in the Loop (CC0)"


def span_lengths(side: int, window: int, keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Two [side, side] maps: each token's window, and the length of its span as one window sees it."""
    edges = window_edges(side**2, window, False)
    count, middle = len(edges) - 1, (len(edges) - 1) // 3
    (spans,) = choose_spans(order("hilbert", side, side).numpy(), side, edges[middle : middle + 2], keys)
    starts, lengths = (each[spans] for each in all_spans(side**2))
    lengths = lengths[starts.argsort()]
    sequences = np.arange(count).repeat(np.diff(edges)), lengths.repeat(lengths)
    return fold(sequences[0], (side, side), "hilbert"), fold(sequences[1], (side, side), "hilbert")


def main() -> None:
    parser = options(__doc__, "windows")
    parser.add_argument("--image", type=Path, default=AERIAL, help="its central square is used")
    parser.add_argument("--source", default="hf:facebook/dinov2-small", help="a ViT")
    parser.add_argument("--size", type=int, default=1120, help="the side in pixels")
    parser.add_argument("--window", type=int, default=256, help="the tokens in a window")
    parser.add_argument("--keys", type=int, help="the keys of a window, in place of pool=16")
    given, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with drawing(given) as stem:
        check_windows(given.window, 0, given.keys)
        require(given.image.exists(), f"There is no image {given.image}. Give --image FILE.")
        image, full = read_image(given.image), extractor_for(FULL, given.source, device)
        side, rest = divmod(given.size, full.patch)
        require(
            not rest and side > 1,
            f"--size must be a multiple of {full.patch}, and at least {2 * full.patch}, not {given.size}.",
        )
        image = centre(image, given.size)
        windows = Arm("windows", given.window, None if given.keys else 16, given.keys)
        arms = {"Full attention": FULL, "Windows": windows, "Tiles": TILES}
        maps = [
            extractor_for(arm, given.source, device)(full.pixels(image, 1)).cpu() for arm in arms.values()
        ]
        keys = key_count(side**2, given.window, 16, given.keys)
        owners, lengths = span_lengths(side, given.window, keys)
        with figure(stem, size=(7.5, 5.7)) as page:
            top, bottom = page.subplots(2, 3, subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
            top[0].imshow(image, interpolation="antialiased")
            top[0].set_title(f"{given.size}x{given.size} pixels, {side**2:,} tokens")
            top[1].imshow(owners % 20, cmap="tab20", vmin=0, vmax=19)
            top[1].set_title(f"Hilbert windows of {given.window} tokens")
            shown = top[2].imshow(np.log2(lengths), cmap="magma_r")
            top[2].set_title(f"The {keys} keys of one window")
            levels = range(int(lengths.max()).bit_length())
            bar = page.colorbar(shown, top[2].inset_axes((1.03, 0, 0.05, 1)), label="Tokens in a key's span")
            bar.set_ticks(levels, labels=[str(2**level) for level in levels])
            for axes, title, features in zip(bottom, arms, maps, strict=True):
                axes.imshow(colours(features.numpy(), maps[0].numpy()))
                axes.set_title(title)
                if features is not maps[0]:
                    axes.set_xlabel(f"cosine to full attention: {cosine(features, maps[0]):.2f}")
            if given.image == AERIAL:
                page.supxlabel(CREDIT, fontsize=7)


if __name__ == "__main__":
    main()
