"""`imports=[...]`: the user's own modules, which register models with timm and curves with this package.

They are found, with the user's other modules that their import statements name, without running any of them. A sweep
copies those. Whatever else of the user's they really run, by any means, is noted as it runs.
"""

import ast
import hashlib
import json
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import FrameType
from typing import Any

from localformer.errors import UserError

# This file exists only in a snapshot of the package. It says where the user's modules were copied to.
SNAPSHOT_INDEX = Path(__file__).parents[1] / "snapshot.json"
FIRST_PATH = list(sys.path)
IMPORTERS = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "runpy")


@dataclass(frozen=True)
class Module:
    name: str  # as Python imports it
    label: str  # its path among a run's copies, such as ideas.py or layers/norm.py
    origin: str  # the user's file
    path: str  # the file that is run: `origin`, or its copy in a snapshot
    source: bytes


@dataclass
class UserCode:
    # The modules that `imports=` names, as Python imports them.
    named: list[str] = field(default_factory=list)
    modules: list[Module] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # where they import from, after Python's own path


def check_modules(names: Sequence[str]) -> None:
    """Refuse a module that is not there."""
    for name in names:
        if not (_own_file(name) or _find(name, [str(Path.cwd())])):
            raise UserError(
                f"imports: there is no module {name}, in {Path.cwd()} or installed. "
                "Give its name, as in imports=[my_ideas], or its file, as in imports=[ideas/my_ideas.py]."
            )


def import_modules(names: Sequence[str]) -> None:
    """Import the user's modules. `names` must come from the user's command, never from a checkpoint."""
    code = find_user_code(names)
    sys.path += [folder for folder in code.folders if folder not in sys.path]
    sys.meta_path[:0] = [_Finder(code.modules)] if code.modules else []
    if code.named:
        from localformer.curves.generators import own_generators

        _watch_executions()
        for module in code.modules:
            _EXECUTED.setdefault(module.path, {})
        with own_generators(seed=0):  # so that what a module draws is the same in every process
            for name in code.named:
                import_module(name)


# For each of the user's files, the content of the other files of the user's that it has run.
_EXECUTED: dict[str, dict[str, bytes]] = {}
PARENT = "__parent__"  # stands for .. in a label, which is also a path inside a run's folder


@cache
def _watch_executions() -> None:
    """Python reports each file that it runs: by an import, by `importlib`, by `runpy` or by `exec`."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "exec":
            return
        caller: FrameType | None = sys._getframe(1)
        while caller and str(caller.f_globals.get("__name__")).partition(".")[0] in IMPORTERS:
            caller = caller.f_back
        file = Path(getattr(arguments[0], "co_filename", ""))
        is_users = caller and caller.f_code.co_filename in _EXECUTED and not _is_installed(file)
        if caller and is_users and file.is_file() and not file.is_relative_to(Path(__file__).parent):
            _EXECUTED[caller.f_code.co_filename][str(file)] = file.read_bytes()
            _EXECUTED.setdefault(str(file), {})

    sys.addaudithook(note)


def executed_modules(code: UserCode) -> dict[str, bytes]:
    """The further files that `code` has run in this process, by their labels: their paths from its first module."""
    known = {Path(each).resolve() for module in code.modules for each in (module.path, module.origin)}
    callers, found = [module.path for module in code.modules], {}
    for caller in callers:
        for file, source in _EXECUTED.get(caller, {}).items():
            callers += [] if file in callers else [file]
            if (path := Path(file).resolve()) not in known:
                parts = Path(os.path.relpath(path, Path(code.modules[0].origin).parent)).parts
                found["/".join(PARENT if part == ".." else part for part in parts)] = source
    return found


def read_labelled(code: UserCode, labels: Iterable[str]) -> dict[str, bytes]:
    """Today's content of files that `executed_modules` found in an earlier process. A missing file is left out."""
    if not code.modules:
        return {}
    folder = Path(code.modules[0].origin).parent
    parts = {label: [".." if part == PARENT else part for part in label.split("/")] for label in labels}
    paths = {label: folder.joinpath(*each) for label, each in parts.items()}
    return {label: path.read_bytes() for label, path in paths.items() if path.is_file()}


def imported_sources(labels: Sequence[str]) -> dict[str, bytes]:
    """The source of those modules that this process has imported: by `imports=`, or by its own import statements."""
    finders = [each for each in reversed(sys.meta_path) if isinstance(each, _Finder)]
    found = {module.label: module.source for finder in finders for module in finder.modules.values()}
    for finder in finders:
        found |= executed_modules(UserCode(modules=list(finder.modules.values())))
    for label in set(labels) - found.keys():
        module = sys.modules.get(label.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
        if (file := Path(getattr(module, "__file__", None) or "")).is_file():
            found[label] = file.read_bytes()
    return {label: found[label] for label in labels if label in found}


def find_user_code(names: Sequence[str]) -> UserCode:
    if not names:
        return UserCode()
    if SNAPSHOT_INDEX.exists():
        return _from_snapshot(names)
    check_modules(names)
    files = {name: file for name in names if (file := _own_file(name))}
    code = UserCode(folders=[*(str(file.parent) for file in files.values()), str(Path.cwd())])
    for name in names:
        if file := files.get(name):
            code.named.append(_import_name(file, code.folders))
            _add(code, code.named[-1], file, file.name)
        else:
            code.named.append(name)
            _follow(code, name)
    return code


def parse(source: bytes, path: str) -> ast.Module:
    try:
        return ast.parse(source, path)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {error}. Correct it.") from error


def _from_snapshot(names: Sequence[str]) -> UserCode:
    stored = json.loads(SNAPSHOT_INDEX.read_bytes())["imports"][json.dumps(list(names))]
    modules = []
    for entry in stored["modules"]:
        copy = SNAPSHOT_INDEX.parent / entry["path"]
        modules.append(Module(**entry | {"path": str(copy), "source": copy.read_bytes()}))
    return UserCode(stored["named"], modules, stored["folders"])


def _own_file(name: str) -> Path | None:
    """A file that is named, or that lies in the working folder, wins over any module of its name."""
    file = Path(name if name.endswith(".py") else f"{name}.py").expanduser()
    return file.resolve() if file.is_file() else None


def _find(name: str, folders: list[str], is_named: bool = True) -> ModuleSpec | None:
    """A module that `imports=` does not name is found as before any user's code ran, which may change `sys.path`."""
    package, *inner = name.split(".")
    spec = None
    if package.isidentifier() and not name.endswith(".py"):
        with suppress(ValueError):  # a module without a spec, such as __main__
            spec = find_spec(package) if is_named else _as_at_the_start(package)
            spec = spec or PathFinder.find_spec(package, folders)
    for part in inner:  # `find_spec` would run the packages on the way
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec


def _as_at_the_start(package: str) -> ModuleSpec | None:
    finders: list[Any] = [each for each in sys.meta_path if not isinstance(each, _Finder)]
    specs = (each.find_spec(package, FIRST_PATH if each is PathFinder else None) for each in finders)
    return next(filter(None, specs), None)


def _import_name(file: Path, folders: list[str]) -> str:
    """The file's stem if that imports the file, so that it never runs twice under two names. Else a unique name."""
    spec = _find(file.stem, folders)
    if spec and spec.origin and Path(spec.origin).resolve() == file:
        return file.stem
    return f"imported_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"


def _follow(code: UserCode, name: str) -> None:
    """Add the module `name` and the packages above it, as far as they are the user's own."""
    parts = name.split(".")
    is_named = parts[0] in (each.partition(".")[0] for each in code.named)
    bare: list[list[str]] = []  # folders without __init__.py. They are the user's if a module in them is
    for path in (parts[:length] for length in range(1, len(parts) + 1)):
        spec = _find(".".join(path), code.folders, is_named)
        if spec is None or parts[0] == "localformer":
            return
        if spec.origin is None:
            bare.append(path)
            continue
        file = Path(spec.origin)
        if file.suffix != ".py" or (_is_installed(file) and not is_named):
            return
        label = "/".join(path) + ("/__init__.py" if file.stem == "__init__" else ".py")
        for package in bare:
            init = Path(*package, "__init__.py")
            _add(code, ".".join(package), file.parents[label.count("/")] / init, init.as_posix())
        _add(code, ".".join(path), file, label)


def _is_installed(file: Path) -> bool:
    in_library = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_library or file.is_relative_to(sysconfig.get_path("stdlib"))


def _add(code: UserCode, name: str, file: Path, label: str) -> None:
    if any(module.name == name for module in code.modules):
        return
    if any(module.label == label for module in code.modules):
        label = f"{len(code.modules)}_{label}"
    module = Module(name, label, str(file), str(file), file.read_bytes() if file.exists() else b"")
    code.modules.append(module)
    for imported in _imported_names(module):
        _follow(code, imported)


def _imported_names(module: Module) -> Iterator[str]:
    """What its import statements name, inside functions too. `from a import b` may mean the module a.b."""
    package = module.name if Path(module.origin).stem == "__init__" else module.name.rpartition(".")[0]
    for node in ast.walk(parse(module.source, module.origin)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package, which fails when it runs
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


class _Finder:
    """Runs each module's `path`. Its `__file__` stays the user's file, so that it finds the data beside it."""

    def __init__(self, modules: list[Module]) -> None:
        self.modules = {module.name: module for module in modules}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if (module := self.modules.get(name)) is None or not Path(module.path).exists():
            return None
        is_package = Path(module.origin).stem == "__init__"
        return spec_from_file_location(
            name,
            module.origin,
            loader=SourceFileLoader(name, module.path),
            submodule_search_locations=[str(Path(module.origin).parent)] if is_package else None,
        )
