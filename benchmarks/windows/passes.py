"""What windows cost on large images: whole passes, a training step, and the plan."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from benchmarks.timing import cost, precision, timed
from benchmarks.windows.arms import FULL, Arm, centre, extractor_for
from benchmarks.windows.measures import cosine, operator_calls
from benchmarks.windows.records import Records, Row
from localformer.data.decoding import read_image
from localformer.errors import UserError
from localformer.models import Localformer
from localformer.tools.features import Extractor
from localformer.windows.spans import CPU, Layout, key_count, plan


def large_images(places: Sequence[Path], side: int, count: int) -> list[Path]:
    """The first `count` images, of these files and folders, whose shorter side has at least `side` pixels."""

    def is_large(path: Path) -> bool:
        try:
            with Image.open(path) as image:
                return min(image.size) >= side
        except (OSError, Image.DecompressionBombError):  # a folder may hold other files
            return False

    paths = [path for place in places for path in (sorted(place.iterdir()) if place.is_dir() else [place])]
    found = [path for path in paths if is_large(path)][:count]
    if len({path.name for path in found}) < len(found):
        raise UserError(
            "The record knows an image by its file name, and two in --photos share one. Rename one."
        )
    return found


def compare_passes(
    records: Records, source: str, paths: Sequence[Path], size: int, arms: Sequence[Arm], device: torch.device
) -> Iterator[Row]:
    """Each image is a round: full attention, then the other `arms` in an order that alternates."""
    full = extractor_for(FULL, source, device)

    def measure(arm: Arm, pixels: Tensor, name: str) -> Row:
        _features(extractor := extractor_for(arm, source, device), pixels[..., : full.patch, : full.patch])
        found, numbers = cost(partial(_features, extractor, pixels), device)  # after the libraries' start
        reference = records.kept(name, lambda: found if arm == FULL else _features(full, pixels))
        return numbers | {"cosine": cosine(found.cpu(), reference)}

    for number, path in enumerate(paths):
        pixels = full.pixels(centre(read_image(path), size), 1)
        for arm in [FULL, *(arms[::-1] if number % 2 else arms)]:
            about = {"size": size, "tokens": (size // full.patch) ** 2, "image": path.name, "arm": str(arm)}
            yield records.row(partial(measure, arm, pixels, f"{path.name}-{size}"), part="pass", **about)


def count_calls(
    records: Records, source: str, size: int, arms: Sequence[Arm], device: torch.device
) -> Iterator[Row]:
    """Of a pass whose plan is made. They do not depend on the image."""

    def measure(arm: Arm) -> Row:
        extractor = extractor_for(arm, source, device)
        work = partial(_features, extractor, extractor.pixels(Image.new("RGB", (size, size)), 1))
        if arm != FULL:
            work()
        return {"calls": operator_calls(work)}

    for arm in arms:
        yield records.row(partial(measure, arm), part="calls", size=size, arm=str(arm))


def _features(extractor: Extractor, pixels: Tensor) -> Tensor:
    with precision(pixels.device):
        return extractor(pixels)


def compare_steps(
    records: Records, name: str, size: int, arms: Sequence[Arm], rounds: int, device: torch.device
) -> Iterator[Row]:
    """Forward, backward and AdamW of the model `name`, on one image."""
    with torch.device("meta"):
        takes_windows = timm.is_model(name) and isinstance(timm.create_model(name), Localformer)
    if not takes_windows:
        raise UserError(f"--step-model must be one of this package's ViTs, such as vit_s14, not {name}.")

    def measure(arm: Arm) -> Row:
        model = timm.create_model(name, img_size=size, **arm.arguments()).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        images, labels = torch.randn(1, 3, size, size, device=device), torch.zeros(1, device=device).long()

        def step() -> None:
            with precision(device):
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return cost(step, device)[1]

    for number in range(rounds):
        for arm in arms[::-1] if number % 2 else arms:
            yield records.row(
                partial(measure, arm), part="step", size=size, model=name, round=number, arm=str(arm)
            )


def time_plans(records: Records, sides: Sequence[int], arms: Sequence[Arm]) -> Iterator[Row]:
    """Both plans, shifted and not, of a grid of each side."""

    def both(arm: Arm, side: int) -> None:
        assert arm.window is not None
        keys = key_count(side**2, arm.window, arm.pool or 0, arm.keys)
        for shift in (False, True):
            plan(Layout(side, side, "zigzag", 1, 0), arm.curve, arm.window, keys, shift, CPU)

    def measure(arm: Arm, side: int) -> Row:
        return {"seconds": timed(partial(both, arm, side), CPU)[1]}

    for side in sides:
        for arm in arms:
            yield records.row(partial(measure, arm, side), part="plan", tokens=side**2, arm=str(arm))
