"""The source code that can affect a job's result."""

import hashlib
import io
import json
import os
import zipfile
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path

from localformer.config.families import PRESETS
from localformer.config.schema import JobConfig, RunConfig
from localformer.files import Json
from localformer.provenance.software import commit
from localformer.provenance.syntax import meaning
from localformer.user_modules import (
    SNAPSHOT_INDEX,
    UserCode,
    executed_modules,
    find_user_code,
    parse,
    read_labelled,
)

PACKAGE = Path(__file__).parents[1]
Code = dict[str, str]  # the digest of each file that counts, by its name
IMPORTS = "imports/"  # before the name of a user's file

# The files that cannot affect a result. Every other file, including a new one, is part of the code's digest.
NO_EFFECT = (
    # Commands and their settings. A run stores the settings themselves.
    *("cli/*", "conf/*", "config/checks.py", "config/identity.py", "config/site.py"),
    # Where and when a job runs, and what it writes.
    *("launch/*", "runs/*", "provenance/*", "__init__.py", "errors.py", "curves/errors.py", "files.py"),
    *("training/context.py", "training/divergence.py", "training/meeting.py", "training/placement.py"),
    *("training/agreement.py", "training/processes.py", "machine.py", "user_modules.py"),
    # Reports.
    *(
        "reports/*",
        "intervals.py",
        "plotting.py",
        "measures.py",
        "training/progress.py",
        "classification/reports.py",
    ),
    # Other commands.
    *("loading.py", "inputs.py", "tools/*"),
)
EVALUATION = ("evaluate.py", "classification/scoring.py")
NO_EFFECT_ON_TASK = {
    "classification": (*EVALUATION, "segmentation/*", "data/masks.py", "data/pairs.py"),
    "segmentation": (*EVALUATION, "classification/*"),
    "extrapolation": (
        "train.py",
        "*/task.py",
        "training/loop.py",
        "training/learner.py",
        "training/optimizer.py",
    ),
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
    """An in-memory copy of the package, and of the user's modules when first needed. Later edits do not change it."""

    def __init__(self) -> None:
        self._package: dict[str, bytes] = {}
        for folder, inner, names in os.walk(PACKAGE, followlinks=True):
            inner[:] = [name for name in inner if name.isidentifier() and name != "__pycache__"]
            within = "".join(f"{part}/" for part in Path(folder).relative_to(PACKAGE).parts)
            self._package |= {
                within + name: Path(folder, name).read_bytes() for name in names if name[0] != "."
            }
        self._users: dict[str, UserCode] = {}

    def source(self, config: JobConfig, stored: Code | None = None) -> Source:
        """The job's code today, found without running any. The code `stored` by a run adds the files that it ran."""
        user = self._user(config)
        labels = [name.removeprefix(IMPORTS) for name in stored or () if name.startswith(IMPORTS)]
        return self._with(config, read_labelled(user, labels))

    def running(self, config: JobConfig) -> Source:
        """The job's code, with every file of the user's that it has run in this process so far."""
        return self._with(config, executed_modules(self._user(config)))

    def _with(self, config: JobConfig, more: dict[str, bytes]) -> Source:
        counted = _counted(tuple(self._package), files_left_out(config))
        files = {f"localformer/{name}": self._package[name] for name in counted}
        users = more | {each.label: each.source for each in self._user(config).modules}
        return Source(files | {IMPORTS + label: text for label, text in users.items()})

    def write(self, folder: Path, configs: list[JobConfig]) -> None:
        """Write a copy of the code into `folder`, for these jobs to run from."""
        files = {f"localformer/{name}": text for name, text in self._package.items()}
        index: Json = {}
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


def digest_of_code(code: Code) -> str:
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


def files_left_out(config: JobConfig) -> tuple[str, ...]:
    """Patterns for the files that count for other jobs, and not for this one."""
    return (*NO_EFFECT_ON_TASK[config.task], *_other_families(config))


def _other_families(config: JobConfig) -> list[str]:
    """The files of the other model families. Empty for a user's model, which may build on any family."""
    if not isinstance(config, RunConfig) or config.model.name not in PRESETS:
        return []
    families = {name: preset.options.__module__.rpartition(".")[2] for name, preset in PRESETS.items()}
    others = sorted(set(families.values()) - {families[config.model.name]})
    return [f"{folder}/{family}*.py" for family in others for folder in ("models", "config/families")]


@lru_cache(maxsize=4096)
def _digest(text: bytes, name: str) -> str:
    return hashlib.sha256(meaning(parse(text, name)).encode()).hexdigest()[:12]
