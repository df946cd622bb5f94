"""Letting users type paths as they are. Hydra's grammar rejects accents, brackets, commas and `=`."""

import re

from hydra.core.override_parser.types import Quote, QuotedString

PATH_KEYS = ("init", "checkpoint", "images", "out", "data_dir", "runs_dir", "run_dir", "dataset.root")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_paths(arguments: list[str], sweeping: bool = False) -> list[str]:
    """Quote the value of each override that is a path. In a sweep, commas still separate its choices."""

    def quoted(argument: str) -> str:
        key, _, value = argument.partition("=")
        if (
            key.lstrip("+") not in PATH_KEYS
            or value in ("", "null")
            or re.fullmatch(r"""(['"]).*\1""", value)
        ):
            return argument
        choices = value.split(",") if sweeping else [value]
        return f"{key}={','.join(choice if choice == 'null' else quote(choice) for choice in choices)}"

    return [quoted(argument) for argument in arguments]
