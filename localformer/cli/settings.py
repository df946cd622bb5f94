"""From Hydra's composed config to typed, checked settings, and to what a SLURM job asks for."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, ListConfig, OmegaConf

from localformer.cli.default_optimizer import MUON, has_begun_with_adamw, has_muon_recipe
from localformer.cli.overrides import COMMANDS, PATH_KEYS, as_typed, explained, key_of, literal, normalize
from localformer.cli.stored_settings import WHOLE_RECIPES, completed_from_runs, continuations, stored_config
from localformer.config import schema, site
from localformer.config.checks import check, check_image_size, choices, serves
from localformer.config.families import PRESETS
from localformer.config.identity import RUN_SETTINGS, is_public, leaves
from localformer.config.schema import SlurmConfig
from localformer.config.sizes import as_setting, evaluation_crop
from localformer.config.switches import aggregator_start, recorded_grid_conv
from localformer.curves.names import shortest
from localformer.errors import UserError, require
from localformer.files import Json, resolved
from localformer.runs.finding import run_path
from localformer.runs.folder import RunFolder
from localformer.text import canonical, read_class_lines
from localformer.user_modules import check_modules

Config = TypeVar(
    "Config", bound=schema.JobConfig | schema.PredictConfig | schema.FeaturesConfig | schema.ExportConfig
)
CONFIG_MODULE = "localformer.conf"


def _list_choices(command: str, *groups: str) -> str:
    """For --help. Hydra's own list would include the folders that only other configs refer to."""
    fill = textwrap.TextWrapper(100, initial_indent="  ", subsequent_indent=" " * 14).fill
    served = {group: [each for each in choices(group) if serves(command, group, each)] for group in groups}
    return "\n".join(fill(f"{group + '=':<12}{' '.join(names)}") for group, names in served.items())


def _whole_patches(side: int, model: str) -> int:
    return side - side % PRESETS[model].arguments.get("patch_size", 1) if model in PRESETS else side


def _crop_at(size: Any, usual: float) -> float:
    size = list(size) if isinstance(size, ListConfig) else size
    with suppress(UserError):  # a wrong size is refused later, under its own key
        check_image_size("", size)
        return evaluation_crop(size, usual)
    return usual


OmegaConf.register_new_resolver("choices", _list_choices, replace=True)
OmegaConf.register_new_resolver("site", site.setting, replace=True)
OmegaConf.register_new_resolver("minutes", site.minutes, replace=True)
OmegaConf.register_new_resolver("notice", site.notice_seconds, replace=True)
OmegaConf.register_new_resolver("nonzero", lambda number: int(number) or None, replace=True)
OmegaConf.register_new_resolver("crop_at", _crop_at, replace=True)
OmegaConf.register_new_resolver("whole_patches", _whole_patches, replace=True)
for _name, _schema in COMMANDS.items():
    # Plain values, which `as_dataclass` checks later: Hydra cannot add a new group to a typed mapping.
    ConfigStore.instance().store(name=f"{_name}_schema", node=asdict(_schema()))


def compose(command: str, overrides: Sequence[str]) -> Any:
    """The settings that `command` would run with."""
    return settings_of(command, normalize(command, list(overrides)), command)


def settings_of(command: str, words: list[str], base: str, run: Path | None = None) -> Any:
    """`words` are normalized overrides of the config `base`, which is that of `run` if there is one."""
    with composing(command, words):
        return checked_settings(command, as_dataclass(command, hydra.compose(base, words)), words, run)


@contextmanager
def composing(command: str, words: Sequence[str] = ()) -> Iterator[None]:
    is_ready = GlobalHydra.instance().is_initialized()
    ready = nullcontext() if is_ready else hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3")
    with explained(command, words), ready:
        yield


def checked_settings(command: str, config: Any, words: Sequence[str], run: Path | None = None) -> Any:
    """Check and complete `config`: the overrides `words` applied to the command's config, or to that of `run`.

    Every command, and every row of a table, gets its final settings here.
    """
    if run:
        config = normalized_and_checked(config)
    elif getattr(config, "continue_from", None) and set(map(key_of, words)).isdisjoint(WHOLE_RECIPES):
        config = _continued(command, config, words)
    else:
        config = normalized_and_checked(config)
        if recipe := init_overrides(config, words):
            config = _recomposed(command, command, words, recipe)
        elif has_muon_recipe(words) and not has_begun_with_adamw(config):
            config = _recomposed(command, command, words, [MUON])
    if isinstance(config, schema.RunConfig):
        has_curve = run or config.experiment or {"flatten", "flatten.name"} & set(map(key_of, words))
        config = completed_from_runs(config, bool(has_curve))
    if isinstance(config, schema.JobConfig):
        flags = ["--config-path", str(run), "--config-name", "config"] if run else []
        config.command = as_typed(command, [*flags, *words])
    return config


def _recomposed(
    command: str, base: str, words: Sequence[str], recipe: Sequence[str] = ()
) -> schema.RunConfig:
    with composing(command, words):
        return normalized_and_checked(as_dataclass(command, hydra.compose(base, [*words, *recipe])))


def _continued(command: str, asked: schema.RunConfig, words: Sequence[str]) -> schema.RunConfig:
    """Take the settings of the `continue_from=` run or, if it was deleted, of a run that continued from it."""
    source = Path(str(asked.continue_from)).expanduser()
    source = source.parent if source.suffix == ".pt" else source
    if not source.exists():
        for run in continuations(asked, source, as_typed(command, words)):
            config = _recomposed(command, stored_config(command, run, words), words)
            if run_path(config) == run:
                return config
    return _recomposed(command, stored_config(command, source, words), words)


def init_overrides(config: object, words: Sequence[str]) -> list[str]:
    """The overrides that `init=` implies. The user's own overrides win, and `experiment=` keeps its own recipe."""
    if not isinstance(config, schema.RunConfig) or config.init is None:
        return []
    given, more = set(map(key_of, words)), []
    if given & {"dataset.mean", "dataset.std"} and "dataset.own_normalization" not in given:
        more.append("dataset.own_normalization=true")
    if "init_recipe" not in given and config.experiment is None:
        if isinstance(config, schema.ClassificationConfig):
            fits = (config.dataset.name, config.optimizer.name) == ("folder", "adamw")
            more.append(f"init_recipe={'own_images' if fits else config.optimizer.name}")
        elif is_public(config.init):  # segmentation's default recipe already fine-tunes
            more.append("init_recipe=layer_scale")
        if "train.keep_best" not in given:
            more.append("train.keep_best=true")
    return more


@cache
def _schema_of(command: str) -> Any:
    return OmegaConf.structured(COMMANDS[command])


def as_dataclass(command: str, composed: DictConfig) -> Any:
    with explained(command):
        if composed.get("launcher") == "slurm":
            site.read_site()  # its errors read better from here than from inside an interpolation
        values: Any = OmegaConf.to_container(composed, resolve=True)
        # Merged once more, because `+key=value` gets a misspelt key past Hydra.
        merged = OmegaConf.merge(_schema_of(command), literal(values))
        if missing := sorted(OmegaConf.missing_keys(merged)):
            raise UserError(f"Give {' and '.join(f'{key}=...' for key in missing)}. --help has examples.")
        return OmegaConf.to_object(merged)


def normalized_and_checked(config: Config) -> Config:
    """Normalize each value to one spelling, then check the config."""
    _normalize_paths(config)
    check_modules(config.imports)
    if isinstance(config, schema.RunConfig):
        check_image_size("dataset.image_size", config.dataset.image_size)
        config.dataset.image_size = as_setting(config.dataset.image_size)
        config.flatten.name = shortest(config.flatten.name)
        config.model.identity_start = aggregator_start(vars(config.model), has_init=config.init is not None)
        config.model.grid_conv = recorded_grid_conv(vars(config.model), has_init=config.init is not None)
    if isinstance(config, schema.EvaluationConfig):
        config.curves = [shortest(curve) for curve in config.curves]
    if isinstance(config, schema.ClassificationConfig | schema.EvaluationConfig):
        _normalize_subset(config.dataset)
    if isinstance(config, schema.SegmentationConfig):
        _normalize_colors(config.dataset)
    if isinstance(config, schema.JobConfig):
        check(config)
    return config


def _normalize_subset(dataset: schema.ClassificationData | schema.ValidationData) -> None:
    """Read `dataset.subset` into `subset_classes`: the classes identify the run, not the file's path."""
    if dataset.subset is not None:
        dataset.subset_classes = read_class_lines(dataset.subset, dataset.root)
        require(dataset.subset_classes, f"dataset.subset={dataset.subset} lists no class. Write one a line.")
    dataset.subset_classes = sorted(set(map(canonical, dataset.subset_classes)))


def _normalize_colors(dataset: schema.SegmentationData) -> None:
    for colors in (dataset.mask_colors, dataset.ignore_colors):
        colors[:] = [color.upper() if color.startswith("#") else color for color in colors]
    dataset.ignore_colors.sort()
    if dataset.num_classes is None and dataset.mask_colors:
        dataset.num_classes = len(dataset.mask_colors)


def _normalize_paths(config: Any) -> None:
    """One spelling for each path, so that `x`, `./x/` and `~/x` are one run."""
    for key, value in leaves(asdict(config)):
        if key not in PATH_KEYS or value is None or is_public(value):
            continue
        if not value:
            raise UserError(f"{key} is empty. Give {key}=PATH.")
        path = Path(value).expanduser()
        real = resolved(path)
        if isinstance(config, schema.JobConfig):
            # Replace a run's folder by its checkpoint's path, even if deleted, so that a resume finds its run.
            is_run = real.is_dir() or not (real.exists() or real.suffix in (".pt", ".pth", ".ckpt"))
            path = real
            if key in RUN_SETTINGS and is_run:
                folder = RunFolder(real)
                path = resolved(folder.checkpoint if key == "continue_from" else folder.weights())
        owner, _, name = key.rpartition(".")
        setattr(attrgetter(owner)(config) if owner else config, name, str(path))


LAUNCHER_KEYS = ("slurm.", "hydra.launcher.")


def slurm_settings(overrides: Sequence[str]) -> SlurmConfig:
    return compose("train_cls", ["launcher=slurm", *_launcher_words(overrides)]).slurm


def _launcher_words(overrides: Sequence[str]) -> list[str]:
    return normalize("train_cls", [word for word in overrides if key_of(word).startswith(LAUNCHER_KEYS)])


def slurm_request(overrides: Sequence[str]) -> Json:
    own, slurm, of_site = _launcher_words(overrides), slurm_settings(overrides), site.read_site()
    with composing("train_cls"):
        composed = hydra.compose("train_cls", ["launcher=slurm", *own], return_hydra_config=True)
        launcher, request = composed.hydra.launcher, Json()
        for key in launcher:
            if key not in ("_target_", "name", "submitit_folder"):
                request[key] = launcher[key]
                if OmegaConf.is_config(request[key]):
                    request[key] = OmegaConf.to_container(request[key], resolve=True)
    sbatch = slurm.sbatch | request["additional_parameters"]
    for key, value in (request | sbatch).items():
        if isinstance(value, str) and len(value.splitlines()) > 1:
            raise UserError(
                f"SLURM's {key} has a line break, which would end its line of the script. Remove it."
            )
    return request | {
        "setup": [*of_site.get("setup", []), *slurm.setup, *(request["setup"] or [])],
        "additional_parameters": {"requeue": True, **of_site.get("sbatch", {}), **sbatch},
    }
