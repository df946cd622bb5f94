"""The error for bad input. It lies here because the curves import nothing from the rest of the package."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Something that the user can fix. The message names the file or key, and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """' Did you mean X?' for the choice nearest to a misspelt word, or nothing."""
    nearest = get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
