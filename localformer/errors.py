"""The error that commands print as a message instead of a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """Something that the user can fix. The message names the file or key, and the fix."""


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
