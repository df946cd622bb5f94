"""`metrics.jsonl`: one JSON object a line. Training lines have `loss`; evaluation lines have `num_images`."""

import json
from pathlib import Path
from typing import Any

from localformer.files import write_text

Line = dict[str, Any]
SCORES = {"top1": "top-1", "top5": "top-5", "miou": "mIoU", "pixel_accuracy": "pixel accuracy"}


def read_metrics(path: Path) -> list[Line]:
    """Every complete line. A run that was killed while writing leaves its last line without an end."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def append_metrics(path: Path, line: Line) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


def rewind_metrics(path: Path, step: int) -> list[Line]:
    """Drop the lines past `step`, which a resumed run is about to write again, and return the others."""
    kept = [line for line in read_metrics(path) if 0 < line["step"] <= step]
    write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
    return kept


def format_scores(scores: Line) -> str:
    shown = ", ".join(f"{label} {scores[key]:.2f}" for key, label in SCORES.items() if key in scores)
    return f"{shown} on {scores['num_images']:,} images"
