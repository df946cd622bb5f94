"""Finished measurements on the disk, so that a benchmark of hours can stop and go on."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from localformer.errors import UserError
from localformer.files import check_writable, replacing, write_text
from localformer.provenance.software import software

Row = dict[str, Any]


class Records:
    """The measurements in `folder`. All were made with one `setup`: the hardware, the versions and the models."""

    def __init__(self, folder: Path, setup: dict[str, Any]) -> None:
        self.folder, self.file, self.setup = folder, folder / "measurements.json", setup
        self.commit = software()["commit"]
        self.rows: dict[str, Row] = {}
        check_writable(self.file)
        if self.file.exists():
            stored = json.loads(self.file.read_bytes())
            if changed := [key for key in setup if stored["setup"].get(key) != setup[key]]:
                raise UserError(
                    f"The measurements in {folder} were made with another {changed[0]}: "
                    f"{stored['setup'].get(changed[0])}. Delete that folder, or give another as --cache."
                )
            self.rows = stored["rows"]

    def row(self, measure: Callable[[], Row], **identity: Any) -> Row:
        """The stored measurement of `identity`, or a new one."""
        name = " | ".join(map(str, identity.values()))
        if name not in self.rows:
            numbers = measure()
            ended = datetime.now(UTC).isoformat(timespec="seconds")
            self.rows[name] = identity | numbers | {"commit": self.commit, "ended": ended}
            write_text(self.file, json.dumps({"setup": self.setup, "rows": self.rows}))
            shown = (f"{key} {value:.4g}" for key, value in numbers.items() if not isinstance(value, str))
            print(f"{name}:", ", ".join(shown), flush=True)
        return self.rows[name]

    def keep(self, name: str, features: Tensor) -> None:
        with replacing(self.folder / f"{name}.pt") as partial:
            torch.save(features.cpu(), partial)

    def kept(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        """The features stored as `name`, on the CPU. They are made if they are missing."""
        if not (path := self.folder / f"{name}.pt").exists():
            self.keep(name, make())
        return torch.load(path)
