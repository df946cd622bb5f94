"""The error that commands print as a message instead of a traceback."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

# mmseg brings the build of OpenCV that needs libGL, and pip writes it over the headless one.
HEADLESS_OPENCV = "pip install --force-reinstall --no-deps opencv-python-headless"


class UserError(ValueError):
    """Something that the user can fix. The message names the file or key, and the fix."""


class RunFailure(UserError):
    """A run broke, where a plain `UserError` refuses a command. It is always noted in the run's folder."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """' Did you mean X?' for the choice nearest to a misspelt word, or nothing."""
    nearest = get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


@contextmanager
def reporting_errors() -> Iterator[None]:
    """A `UserError` ends the program with its message alone."""
    try:
        yield
    except UserError as error:
        raise SystemExit(f"Error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def first_few(items: Sequence[object], limit: int, separator: str = "; ") -> str:
    """A list for a message, cut after `limit` items."""
    shown = [str(item) for item in items[:limit]]
    if len(items) > limit:
        shown.append(f"and {len(items) - limit:,} more")
    return separator.join(shown)
