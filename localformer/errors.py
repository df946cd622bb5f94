"""The error that commands print as a message instead of a traceback."""

import math
import os
import select
import signal
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from localformer.curves.errors import UserError, suggest

# mmseg installs the OpenCV build that needs libGL, which overwrites the headless build.
HEADLESS_OPENCV = "pip install --force-reinstall --no-deps opencv-python-headless"
STDOUT = 1


class RunFailure(UserError):
    """A run failed, and its folder records why. A plain `UserError` only refuses a command."""


class NotFinite(RunFailure):
    """A model's outputs are NaN or infinite."""


@contextmanager
def reporting_errors() -> Iterator[None]:
    """On a `UserError`, exit with its message and no traceback."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        exit_if_unread()
        raise
    except UserError as error:
        raise SystemExit(f"Error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def exit_if_unread() -> None:
    """Exit quietly, as other programs do, if the output goes into a pipe whose reader has left, such as `head`."""
    output = select.poll()
    output.register(STDOUT, select.POLLERR)
    if output.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)  # or Python would report the pipe again as it exits
        raise SystemExit(128 + signal.SIGPIPE) from None


def first_few(items: Sequence[object], limit: int, separator: str = "; ") -> str:
    """A list for a message, cut after `limit` items."""
    shown = [str(item) for item in items[:limit]]
    if len(items) > limit:
        shown.append(f"and {len(items) - limit:,} more")
    return separator.join(shown)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(
            f"{key}={value} is not known.{suggest(value, choices)} Choose from {', '.join(choices)}."
        )


def check_range(key: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not (low <= value <= high and math.isfinite(value)):
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{key}={value} is out of range. Give a number {limits}.")


def not_finite(source: object) -> NotFinite:
    """The error for NaN or infinite outputs, which would otherwise look like predictions of the first class."""
    return NotFinite(
        f"The model of {source} gives outputs that are not finite, so it has no score and no predictions. "
        "Check its code and its weights. Under fp16, try bf16 or fp32."
    )
