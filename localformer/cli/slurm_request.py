"""What a SLURM job asks for: `site.yaml`, changed by the overrides `slurm.*` and `hydra.launcher.*`."""

from collections.abc import Sequence
from typing import Any

import hydra
from omegaconf import OmegaConf

from localformer.cli.overrides import key_of, normalize
from localformer.cli.settings import compose, composing
from localformer.config.schema import SlurmConfig
from localformer.config.site import read_site
from localformer.errors import UserError

LAUNCHER_KEYS = ("slurm.", "hydra.launcher.")


def slurm_settings(overrides: Sequence[str]) -> SlurmConfig:
    return compose("train_cls", ["launcher=slurm", *_own(overrides)]).slurm


def _own(overrides: Sequence[str]) -> list[str]:
    return normalize("train_cls", [word for word in overrides if key_of(word).startswith(LAUNCHER_KEYS)])


def slurm_request(overrides: Sequence[str]) -> dict[str, Any]:
    own, slurm, site = _own(overrides), slurm_settings(overrides), read_site()
    with composing("train_cls"):
        launcher = hydra.compose(
            "train_cls", ["launcher=slurm", *own], return_hydra_config=True
        ).hydra.launcher
        keys = [key for key in launcher if key not in ("_target_", "name", "submitit_folder")]
        request: Any = {
            key: OmegaConf.to_container(value, resolve=True)
            if OmegaConf.is_config(value := launcher[key])
            else value
            for key in keys
        }
    for key, value in (request | slurm.sbatch | request["additional_parameters"]).items():
        if isinstance(value, str) and len(value.splitlines()) > 1:
            raise UserError(
                f"SLURM's {key} has a line break, which would end its line of the script. Remove it."
            )
    return request | {
        "setup": [*site.get("setup", []), *slurm.setup, *(request["setup"] or [])],
        "additional_parameters": {
            "requeue": True,
            **site.get("sbatch", {}),
            **slurm.sbatch,
            **request["additional_parameters"],
        },
    }
