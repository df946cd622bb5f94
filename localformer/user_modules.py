"""`imports=[...]`: the user's own modules, which register models with timm and curves with this package."""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from localformer.errors import UserError


def check_modules(names: Iterable[str]) -> None:
    """Refuse a module that is not there, without running any."""
    for name in names:
        package = _importable(name).partition(".")[0]
        if not package.isidentifier() or (package not in sys.modules and find_spec(package) is None):
            raise UserError(_not_found(name))


def import_modules(names: Iterable[str]) -> None:
    """Only names that the user gave to this command come here, never those that a checkpoint holds."""
    for name in names:
        module = _importable(name)
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # the module is there, and something that it imports is not
            raise UserError(_not_found(name)) from error


def _importable(name: str) -> str:
    """The module's name, after its folder is put on the path. An installed command lacks the working folder."""
    is_file = name.endswith(".py")
    folder = str(Path(name).expanduser().parent.absolute() if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    return Path(name).stem if is_file else name


def _not_found(name: str) -> str:
    return (
        f"imports: there is no module {name}, in {Path.cwd()} or installed. "
        "Give its name, as in imports=[my_ideas], or its file, as in imports=[ideas/my_ideas.py]."
    )
