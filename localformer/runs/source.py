"""The source code that a job runs, and the part of it that can affect the job's result."""

import ast
import hashlib
import io
import json
import os
import zipfile
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from localformer.config.schema import JobConfig, RunConfig
from localformer.families import PRESETS
from localformer.runs.provenance import commit
from localformer.user_modules import SNAPSHOT_INDEX, UserCode, find_user_code, parse

PACKAGE = Path(__file__).parents[1]
Code = dict[str, str]  # the digest of each file that counts, by its name
IMPORTS = "imports/"  # before the name of a user's file

# The files that cannot affect a result. Any other counts, so a new file does too.
NO_EFFECT = (
    # Commands and their settings. A run stores the settings themselves.
    *("cli/*", "conf/*", "config/checks.py", "config/config_files.py", "config/headings.py"),
    *("config/identity.py", "config/site.py", "config/stored.py"),
    # Where and when a job runs, and what it writes.
    *("launch/*", "runs/*", "__init__.py", "errors.py", "files.py", "outputs.py", "user_modules.py"),
    *("training/divergence.py", "training/memory.py", "training/stopping.py"),
    # Reports.
    *("intervals.py", "plotting.py", "text.py", "measures/*", "training/progress.py"),
    *("training/wandb_logger.py", "classification/per_class.py", "classification/extrapolation_report.py"),
    # Other commands, and preparing data. A run stores a digest of the data itself.
    *("export/*", "features/*", "loading.py", "*/prediction.py", "data/formats/cifar_download.py"),
    *("data/formats/imagenet_archives.py", "data/formats/shard_writing.py"),
)
EVALUATION = ("evaluate.py", "classification/extrapolation.py", "segmentation/scoring.py")
SEGMENTATION = ("segmentation/*", "data/formats/ade20k.py", "data/formats/mask*", "data/formats/pair*")
NO_EFFECT_ON_TASK = {
    "classification": (*EVALUATION, *SEGMENTATION),
    "segmentation": (*EVALUATION, "classification/*"),
    "extrapolation": ("train.py", "*/task.py", "training/loop.py", "training/learner.py"),
}


@dataclass(frozen=True)
class Source:
    """The files that can affect one job's result."""

    files: dict[str, bytes]

    @cached_property
    def code(self) -> Code:
        return {name: _digest(text, name) for name, text in sorted(self.files.items())}

    def zipped(self) -> bytes:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, text in sorted(self.files.items()):
                archive.writestr(name, text, zipfile.ZIP_DEFLATED, compresslevel=1)
        return buffer.getvalue()


class Snapshot:
    """The package as it is now, and the user's modules as they are when first asked for. Later edits miss it."""

    def __init__(self) -> None:
        self._package: dict[str, bytes] = {}
        for folder, inner, names in os.walk(PACKAGE, followlinks=True):
            inner[:] = [name for name in inner if name.isidentifier() and name != "__pycache__"]
            within = "".join(f"{part}/" for part in Path(folder).relative_to(PACKAGE).parts)
            self._package |= {
                within + name: Path(folder, name).read_bytes() for name in names if name[0] != "."
            }
        self._users: dict[str, UserCode] = {}

    def source(self, config: JobConfig) -> Source:
        counted = _counted(tuple(self._package), (*NO_EFFECT_ON_TASK[config.task], *_other_families(config)))
        files = {f"localformer/{name}": self._package[name] for name in counted}
        return Source(files | {IMPORTS + each.label: each.source for each in self._user(config).modules})

    def write(self, folder: Path, configs: list[JobConfig]) -> None:
        """A copy for these jobs to run from."""
        files = {f"localformer/{name}": text for name, text in self._package.items()}
        index: dict[str, Any] = {}
        for config in configs:
            if (key := json.dumps(config.imports)) in index:
                continue
            user, modules = self._user(config), []
            for module in user.modules:
                path = f"imports{len(index)}/{module.label}"
                files[path] = module.source
                modules.append(
                    {"name": module.name, "label": module.label, "origin": module.origin, "path": path}
                )
            index[key] = asdict(user) | {"modules": modules}
        files[SNAPSHOT_INDEX.name] = json.dumps({"commit": self._commit, "imports": index}).encode()
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)

    @cached_property
    def _commit(self) -> str | None:
        return commit()

    def _user(self, config: JobConfig) -> UserCode:
        if (key := json.dumps(config.imports)) not in self._users:
            self._users[key] = find_user_code(config.imports)
        return self._users[key]


def version(code: Code) -> str:
    """One digest for all the files."""
    return hashlib.sha256(json.dumps(code, sort_keys=True).encode()).hexdigest()[:12]


@lru_cache
def _counted(names: tuple[str, ...], left_out: tuple[str, ...]) -> list[str]:
    """A file that Python cannot import, such as `loop copy.py`, does not count."""
    return [
        name
        for name in names
        if name.endswith(".py")
        and Path(name).stem.isidentifier()
        and not any(fnmatchcase(name, pattern) for pattern in (*NO_EFFECT, *left_out))
    ]


def _other_families(config: JobConfig) -> list[str]:
    """Their files. A model of the user's may be built on any family."""
    if not isinstance(config, RunConfig) or config.model.name not in PRESETS:
        return []
    families = {name: preset.options.__module__.rpartition(".")[2] for name, preset in PRESETS.items()}
    others = sorted(set(families.values()) - {families[config.model.name]})
    return [f"{folder}/{family}.py" for family in others for folder in ("families", "models")]


@lru_cache(maxsize=4096)
def _digest(text: bytes, name: str) -> str:
    return hashlib.sha256(_meaning(parse(text, name)).encode()).hexdigest()[:12]


def _meaning(node: Any) -> str:
    """The syntax tree as text, without docstrings. It has no comments or formatting to begin with.

    `ast.dump` would give each release of Python another digest. They differ in their empty fields, and in the
    empty texts within an f-string.
    """
    if isinstance(node, list):
        return " ".join(filter(None, map(_meaning, node)))
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        return ""
    if isinstance(node, ast.JoinedStr):
        return f"f({_meaning([part for part in node.values if getattr(part, 'value', None) != ''])})"
    parts = {name: _meaning(value) for name, value in ast.iter_fields(node) if value is not None}
    return f"{type(node).__name__}({', '.join(f'{name}={text}' for name, text in parts.items() if text)})"
