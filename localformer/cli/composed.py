"""Settings that were composed before, kept beside the configs as Python keeps its bytecode.

Hydra takes a tenth of a second for each, and the tables have dozens.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import hydra

from localformer.cli.overrides import CONFIG_FOLDER, normalize
from localformer.cli.settings import composing, settled, structured
from localformer.config.stored import from_settings
from localformer.errors import UserError
from localformer.files import write_text

STORE = CONFIG_FOLDER / "__pycache__" / "composed.json"
MAX_KEPT = 500


class Composer:
    def __init__(self) -> None:
        package = CONFIG_FOLDER.parent
        sources = [*CONFIG_FOLDER.rglob("*.yaml"), *package.glob("config/*.py"), *package.glob("cli/*.py")]
        text = b"".join(os.fsencode(path) + path.read_bytes() for path in sorted(sources))
        variables = [os.environb.get(name) for name in re.findall(rb"oc\.env:\s*(\w+)", text)]
        self.version = hashlib.sha256(text + repr(variables).encode()).hexdigest()
        self.kept: dict[str, Any] = {}
        self.changed = False
        with suppress(OSError, ValueError, KeyError):
            self.kept = json.loads(STORE.read_bytes())[self.version]

    def __call__(self, command: str, overrides: Sequence[str], fixed: dict[str, Any]) -> Any:
        """As `settings.compose`. `fixed` holds top-level settings that no other one depends on."""
        key = json.dumps([command, *overrides])
        if key not in self.kept or "${" in key:
            with composing(command):
                composed = hydra.compose(command, normalize(command, list(overrides)))
            self.kept[key], self.changed = asdict(structured(command, composed)), True
        return settled(from_settings(self.kept[key] | fixed))

    def save(self) -> None:
        if self.changed:
            with suppress(UserError):  # an installation that is read-only is only slower
                write_text(STORE, json.dumps({self.version: dict(list(self.kept.items())[-MAX_KEPT:])}))
