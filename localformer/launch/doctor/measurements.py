"""The speeds that the doctor has measured on this site. They lie beside `site.yaml`, and a table's plan reads them."""

import json
from pathlib import Path
from typing import NamedTuple

from localformer.config.site import site_path
from localformer.errors import UserError
from localformer.files import write_text

MEASUREMENT = "measurement.json"  # in the rehearsal's folder


class Measurement(NamedTuple):
    model: str
    gpu: str | None  # its name; None on a CPU
    multiply_adds: int  # of one image's forward pass
    training: float  # the seconds of one device for each image, with its loading
    evaluation: float
    data_wait: float = 0.0  # the share of `training` that was spent waiting for the loader
    activation_checkpointing: bool = False


def measurements_path() -> Path:
    return site_path().with_suffix(".speeds.json")


def read_measurements() -> list[Measurement]:
    if not (path := measurements_path()).exists():
        return []
    try:
        return [Measurement(**entry) for entry in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, and run the doctor again.") from error


def keep_measurement(rehearsal: Path) -> None:
    """It replaces an earlier one of the same model and size."""
    new = Measurement(*json.loads((rehearsal / MEASUREMENT).read_bytes()))
    others = [
        old for old in read_measurements() if (old.model, old.multiply_adds) != (new.model, new.multiply_adds)
    ]
    write_text(measurements_path(), json.dumps([each._asdict() for each in (*others, new)], indent=1))
