"""Telling which release can read a stored file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from localformer.errors import UserError

FORMAT_VERSION = 1  # of config.yaml, last.pt and result.json


def check_version(content: Any, path: Path) -> None:
    if not isinstance(content, Mapping) or not isinstance(content.get("format_version"), int):
        raise UserError(f"{path} was not written by Localformer: it has no format_version.")
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade localformer."
        )
