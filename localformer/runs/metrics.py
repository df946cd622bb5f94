"""A run's two logs: `train.log`, which the console also shows, and `metrics.jsonl`.

The metrics are one JSON object a line. Training lines have `loss`, and evaluation lines have `num_images`.
"""

import json
import logging
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

from tqdm import tqdm

from localformer.errors import exit_if_unread
from localformer.files import Json, write_text

log = logging.getLogger(__name__)
Line = Json
SCORES = {"top1": "top-1", "top5": "top-5", "miou": "mIoU", "pixel_accuracy": "pixel accuracy"}
EMA = "ema_"  # before the key of a score of the averaged weights
TERM = "loss_"  # before the name of a term from the model's `extra_losses`


def read_metrics(path: Path) -> list[Line]:
    """Every whole line. The metrics are only a log, so a damaged line is left out and stops nothing."""
    texts = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a killed run leaves half a line
    lines = []
    for text in texts:
        with suppress(ValueError):
            line = json.loads(text)
            if isinstance(line, dict) and isinstance(line.get("step"), int) and "epoch" in line:
                lines.append(line)
    if len(lines) < len(texts):
        log.warning(f"{path} has {len(texts) - len(lines)} damaged line(s), which are left out.")
    return lines


def append_metrics(path: Path, line: Line) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


def rewind_metrics(path: Path, step: int, rescoring: bool = False) -> list[Line]:
    """Drop the lines that a run is about to write again when it resumes after `step`, and return the others."""
    kept = [line for line in read_metrics(path) if step > 0 and line["step"] <= step]
    if rescoring:
        kept = [line for line in kept if line["step"] < step or "num_images" not in line]
    write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
    return kept


def format_scores(scores: Json) -> str:
    shown = ", ".join(f"{label} {scores[key]:.2f}" for key, label in SCORES.items() if key in scores)
    averaged = ", ".join(
        f"{label} {scores[EMA + key]:.2f}" for key, label in SCORES.items() if EMA + key in scores
    )
    return f"{shown} on {scores['num_images']:,} images" + (f"; with EMA {averaged}" if averaged else "")


def format_result(details: Json) -> str:
    """The scores of last.pt and, if the run kept it, of best.pt. The text says which one `load(RUN)` opens."""
    if "best" not in details:
        return format_scores(details)
    best = details["best"]
    lines = {
        "last.pt": f"{format_scores(details)} (last.pt)",
        "best.pt": f"{format_scores(best)}, chosen on validation (best.pt, from step {best['step']:,})",
    }
    if "chosen" in details:
        lines[details["chosen"]] += ". load(RUN) opens these weights"
    return "\n".join(lines.values())


def format_progress(lines: Sequence[Line], with_time: bool = True) -> str:
    """How far a run has come, its latest score, and the time that it still needs."""
    if not lines:
        return ""
    parts = [f"epoch {lines[-1]['epoch']:.1f}", f"step {lines[-1]['step']:,}"]
    if scored := [line for line in lines if "num_images" in line]:
        parts += [f"{SCORES[key]} {scored[-1][key]:.2f}" for key in ("top1", "miou") if key in scored[-1]]
    if with_time and (left := [line["seconds_left"] for line in lines if "seconds_left" in line]):
        parts.append(f"{timedelta(seconds=left[-1])} left")
    return ", ".join(parts)


def series(lines: Sequence[Line], key: str) -> list[tuple[float, float]]:
    """(epoch, value) for a plot.

    A loss is the mean since the last line, and an evaluation can cut that interval to a single step. Such a short
    interval is joined to the one before it, or its noise would look like a cliff.
    """
    lines = [line for line in lines if key in line]
    if key != "loss" or not lines:
        return [(line["epoch"], line[key]) for line in lines]
    lengths = [later["step"] - earlier["step"] for earlier, later in pairwise(lines)]
    usual = statistics.median_high(lengths or [1])
    points, steps = [(lines[0]["epoch"], lines[0][key])], min(lines[0]["step"], usual)
    for line, length in zip(lines[1:], lengths, strict=True):
        before = steps if 2 * length < usual else 0
        total = (points.pop()[1] * before if before else 0) + line[key] * length
        steps = before + length
        points.append((line["epoch"], total / steps))
    return points


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stdout)  # above a progress bar, not through it
            sys.stdout.flush()
        except BrokenPipeError:  # the run has not failed, and the same command resumes it
            exit_if_unread()
            raise


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the console has the same line, and the next save reports the cause."""


@contextmanager
def logging_to(file: Path | None = None, is_main_rank: bool = True) -> Iterator[None]:
    """Within the block, the main rank logs to the console and to `file`. Other ranks are silent."""
    logger = logging.getLogger("localformer")
    before = logger.handlers, logger.level, logger.propagate
    handlers: list[logging.Handler] = [_Console(logging.INFO) if is_main_rank else logging.NullHandler()]
    if file is not None and is_main_rank:
        handlers.append(_LogFile(file, encoding="utf-8", errors="backslashreplace"))
        handlers[-1].setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.handlers, logger.propagate = handlers, False
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        for handler in handlers:
            with suppress(OSError):
                handler.close()
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)


def training_images_note(data: Json) -> str | None:
    """A note on whether the score includes training images. `data` is the result's data summary."""
    notes = []
    if count := data.get("training_images_left_out"):
        notes.append(
            f"Left out of the score: {count:,} image(s) that the model was trained on, or copies of them."
        )
    if count := data.get("training_images_scored"):
        included = "an unknown number of images" if count == "unknown" else f"{count:,} image(s)"
        notes.append(f"Not a held-out score: it includes {included} that the model was trained on.")
    if data.get("training_images_unknown"):
        notes.append(
            "Not every image that these weights were trained on is known, so the score may include some."
        )
    return " ".join(notes) or None
