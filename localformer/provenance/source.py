"""The source code that can affect a job's result."""

import ast
import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path

from localformer.config.checks import MAX_SIDE
from localformer.config.families import PRESETS
from localformer.config.options import Preset
from localformer.config.schema import JobConfig, RunConfig
from localformer.curves.names import SHUFFLE, in_turn, split_name
from localformer.files import Json
from localformer.provenance.reach import bound_name, reach
from localformer.provenance.software import commit
from localformer.provenance.syntax import meaning
from localformer.provenance.weights import read_description
from localformer.user_modules import (
    SNAPSHOT_INDEX,
    UserCode,
    executed_modules,
    find_user_code,
    parse,
    read_labelled,
)

PACKAGE = Path(__file__).parents[1]
# The digest of each file that counts, by its name, or of a part of one, as in "imports/ideas.py: no_norm".
# An empty part has an empty digest.
Code = dict[str, str]
FAMILIES = "config/families/"
IMPORTS = "imports/"  # before the name of a user's file

# The files that cannot affect a result. Every other file, including a new one, is part of the code's digest.
NO_EFFECT = (
    # Commands and their settings. A run stores the settings themselves.
    *("cli/*", "conf/*", "config/checks.py", "config/identity.py", "config/site.py"),
    # The lists of the families. A run counts the families and the sizes that it uses.
    *("models/__init__.py", "config/families/__init__.py"),
    # Where and when a job runs, and what it writes.
    *("launch/*", "runs/*", "provenance/*", "__init__.py", "errors.py", "curves/errors.py", "files.py"),
    *("training/context.py", "training/divergence.py", "training/meeting.py", "training/placement.py"),
    *("training/agreement.py", "training/processes.py", "machine.py", "user_modules.py"),
    # Reports.
    *("reports/*", "intervals.py", "plotting.py", "measures.py"),
    *("training/progress.py", "classification/reports.py"),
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
    code: Code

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
        return self._with(config, read_labelled(self._user(config), whole_files(stored or {})))

    def running(self, config: JobConfig) -> Source:
        """The job's code, with every file of the user's that it has run in this process so far."""
        return self._with(config, executed_modules(self._user(config)))

    def _with(self, config: JobConfig, whole: dict[str, bytes]) -> Source:
        named = {each.label: each.source for each in self._user(config).modules}
        return self.of_files(config, whole | named, whole)

    def of_files(self, config: JobConfig, users: dict[str, bytes], whole: Collection[str]) -> Source:
        """`users` are the user's files by their labels. Of those not in `whole`, only what the job reaches counts."""
        parts, words = reach(tuple(users.items()), frozenset(whole), _names(config))
        presets = [each for name, each in PRESETS.items() if words is None or name in words]
        left_out = (*NO_EFFECT, *NO_EFFECT_ON_TASK[config.task], *self._other_families(presets, words))
        files = {
            f"localformer/{name}": self._package[name] for name in _counted(tuple(self._package), left_out)
        }
        files |= {IMPORTS + label: users[label] for label in whole if label in users}
        code = {name: _file_digest(text, name) for name, text in files.items()}
        code |= {f"{IMPORTS}{label}: {name}": text and _digest(text) for (label, name), text in parts.items()}
        code |= {
            f"localformer/{FAMILIES}{_family(each)}.py: {each.name}": _size_digest(each) for each in presets
        }
        return Source(
            files | {IMPORTS + label: text for label, text in users.items()}, dict(sorted(code.items()))
        )

    def _other_families(self, presets: list[Preset], words: set[str] | None) -> Iterator[str]:
        """The files of each family whose sizes, modules and classes the job's code never mentions."""
        if words is None:
            return
        used = (*map(_family, presets), *(word.lower() for word in words))
        for family in (Path(name).stem for name in self._package if name.startswith(FAMILIES)):
            if not any(word.startswith(family) for word in used):
                yield from (f"models/{family}*.py", f"{FAMILIES}{family}.py")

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
    return _digest(json.dumps({key: digest for key, digest in code.items() if digest}, sort_keys=True))


def file_and_part(key: str) -> tuple[str, str]:
    """Of a key of `Code`. The part is empty if the key is a whole file."""
    file, found, part = key.rpartition(".py: ")
    return (f"{file}.py", part) if found else (key, "")


def whole_files(code: Code) -> list[str]:
    """The labels of the user's files that count whole: those that no import statement names, or all before format 8."""
    return [
        key.removeprefix(IMPORTS) for key in code if key.startswith(IMPORTS) and not file_and_part(key)[1]
    ]


def _names(config: JobConfig) -> frozenset[str] | None:
    """The names of the job's model and ablation. None if they are not known."""
    if isinstance(config, RunConfig):
        # A run records no order for a shuffle, so a user's curve of that name counts by its text.
        names = [config.model.name, config.model.ablation, *re.findall(rf"{SHUFFLE}\d*", config.flatten.name)]
    elif model := read_description(Path(config.checkpoint)).get("architecture"):
        # An evaluation records no orders, so its curves count by their text.
        curves = "+".join([*config.curves, model["arguments"].get("flatten", "")])
        names = [model["name"], model.get("ablation"), *(split_name(each).base for each in in_turn(curves))]
    else:
        return None
    return frozenset(name.partition(".")[0] for name in names if name)  # without timm's tag


@lru_cache
def _counted(names: tuple[str, ...], left_out: tuple[str, ...]) -> list[str]:
    """A file that Python cannot import, such as `loop copy.py`, does not count."""
    return [
        name
        for name in names
        if name.endswith(".py")
        and Path(name).stem.isidentifier()
        and not any(fnmatchcase(name, pattern) for pattern in left_out)
    ]


def _family(preset: Preset) -> str:
    return preset.options.__module__.rpartition(".")[2]


def _size_digest(preset: Preset) -> str:
    return _digest(repr((preset.side, sorted(preset.arguments.items()), _patches(preset.choose_patch))))


@lru_cache
def _patches(choose_patch: Callable[[int], int]) -> str:
    return repr([choose_patch(side) for side in range(1, MAX_SIDE + 1)])


@lru_cache(maxsize=4096)
def _file_digest(text: bytes, name: str) -> str:
    tree = parse(text, name)
    if name == "localformer/config/schema.py":  # without its fields, since a run stores their values
        tree.body = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    elif name.startswith(f"localformer/{FAMILIES}"):  # without its tables of sizes, which count one by one
        code = [each for each in tree.body if isinstance(each, ast.ClassDef | ast.FunctionDef)]
        used = {node.id for each in code for node in ast.walk(each) if isinstance(node, ast.Name)}
        tree.body = [each for each in tree.body if each in code or bound_name(each) in used]
    return _digest(meaning(tree))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
