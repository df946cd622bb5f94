"""The parts of the user's modules that a run can reach, found without running them.

A module's top level always counts. A definition counts if the run names it, or if counted code mentions its name.
A statement is a definition only if running it does nothing but bind a name.
"""

import ast
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from localformer.provenance.syntax import is_docstring, meaning
from localformer.user_modules import parse

TOP_LEVEL = "its top level"
# Importing one of these changes no result. Any other library might.
LIBRARIES = {
    *sys.stdlib_module_names,
    *("torch", "torchvision", "timm", "numpy", "scipy", "einops", "PIL", "matplotlib", "localformer"),
}
# Decorators and functions that affect nothing but the definition in which they stand.
PURE = {
    *("register_model", "curve", "ablation", "generate_default_cfgs", "dataclass", "field", "partial"),
    *("cache", "lru_cache", "contextmanager", "no_grad", "inference_mode", "ignore", "getLogger", "Path"),
    *("property", "cached_property", "staticmethod", "classmethod", "dict", "tensor", "sqrt"),
}
# Code that has one of these words may use a definition without mentioning its name.
COMPUTED = "a computed name"
REFLECTION = {
    *(COMPUTED, "globals", "locals", "instantiate", "metaclass", "default_cfgs", "ABLATIONS", "CURVES"),
    *("__import__", "import_module", "__globals__", "__subclasses__", "__init_subclass__"),
}
# With these it may too, if it also mentions one of the user's modules.
INSPECTION = {"getattr", "vars", "getmembers", "attrgetter", "__dict__"}
LOOKUPS = ("create_model", "model_entrypoint")  # of a model by its name
Part = tuple[str, str]  # a file, and the name of a definition in it or TOP_LEVEL


class Reach(NamedTuple):
    parts: dict[Part, str]  # the meaning of each part that counts
    words: set[str] | None  # the names that those parts mention. None if they may use any name


@lru_cache(maxsize=256)
def reach(files: tuple[tuple[str, bytes], ...], whole: frozenset[str], names: frozenset[str] | None) -> Reach:
    """What a run reaches from its `names`, or from any name. All of the files in `whole` counts."""
    own_modules = {file.partition("/")[0].removesuffix(".py") for file, _ in files}
    parts: dict[Part, list[ast.AST]] = {}
    for file, text in files:
        body = parse(text, file).body
        found = {TOP_LEVEL: list[ast.AST](body)} if file in whole else _parts(body, own_modules)
        parts |= {(file, name): nodes for name, nodes in found.items()}
    modules = {word for file, _ in files for word in file.removesuffix(".py").split("/")}
    # What the top level reaches may read a curve at import, before the run records its orders.
    reached = _reached(parts, modules, (TOP_LEVEL, "__getattr__"), has_orders=False)
    reached |= _reached(parts, modules, names or (), has_orders=True)
    words = set(names or ()).union(*reached.values())
    is_opaque = names is None or bool(words & REFLECTION or (words & INSPECTION and words & modules))
    counted = {part: meaning(parts[part]) for part in parts if is_opaque or part in reached}
    for name in names or ():  # of several files that register one name, the last one wins
        for index, part in enumerate([part for part in counted if part[1] == name][1:]):
            counted[part] += f" after {index + 1} other(s)"
    counted = {part: text for part, text in counted.items() if part[0] not in whole}
    return Reach(counted, None if is_opaque else words)


def _reached(
    parts: dict[Part, list[ast.AST]], modules: set[str], roots: Collection[str], has_orders: bool
) -> dict[Part, set[str]]:
    """The parts named `roots` and all that they lead to, each with the words that it mentions.

    With `has_orders`, a curve's name leads nowhere.
    """
    found, words = [part for part in parts if part[1] in roots], {}
    for file, name in found:  # the list grows
        variables, others, texts = _mentions(parts[file, name])
        words[file, name] = variables | others | texts
        has_star = "*" in _mentions(parts[file, TOP_LEVEL]).others
        found += [
            (home, word)
            for (home, word), nodes in parts.items()
            if (home, word) not in found
            and (
                (word in variables and (home == file or has_star))
                or (word in others and (home != file or variables & modules))
                or (word in texts and not (has_orders and _is_curve(nodes)))
            )
        ]
    return words


def _parts(body: list[ast.stmt], own_modules: Collection[str]) -> dict[str, list[ast.AST]]:
    """A module's top level, and its definitions by name."""
    parts: dict[str, list[ast.AST]] = defaultdict(list, {TOP_LEVEL: []})
    bindings = Counter(map(bound_name, body))
    for statement in body:
        name = bound_name(statement)
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for name, single in _imports(statement, own_modules):
                parts[name] += [] if meaning(single) in map(meaning, parts[name]) else [single]
        elif isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            parts[TOP_LEVEL] += statement.orelse
        elif name is None or bindings[name] > 1 or not _only_binds(statement):
            parts[TOP_LEVEL].append(statement)
        elif name == "default_cfgs":  # timm gives each entry to the model of that name
            table = next((node for node in ast.walk(statement) if isinstance(node, ast.Dict)), None)
            for key, entry in zip(table.keys, table.values, strict=True) if table else [(None, statement)]:
                model = str(key.value).partition(".")[0] if isinstance(key, ast.Constant) else TOP_LEVEL
                parts[model].append(entry)
        else:
            parts[name].append(statement)
    return parts


def _imports(
    statement: ast.Import | ast.ImportFrom, own_modules: Collection[str]
) -> Iterator[tuple[str, ast.AST]]:
    """One statement for each name that it binds. The user's own modules count by themselves."""
    for alias in statement.names:
        single: ast.AST
        if isinstance(statement, ast.ImportFrom):
            package = "." if statement.level else str(statement.module).partition(".")[0]
            name, single = (
                alias.asname or alias.name,
                ast.ImportFrom(statement.module, [alias], statement.level),
            )
        else:
            package = alias.name.partition(".")[0]
            is_plain = package in LIBRARIES and not alias.asname  # `import torch.nn` binds torch
            name, single = alias.asname or package, ast.Import([ast.alias(package) if is_plain else alias])
        yield name if name != "*" and package in (".", *LIBRARIES, *own_modules) else TOP_LEVEL, single


def bound_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def _only_binds(statement: ast.stmt) -> bool:
    evaluated: list[ast.AST] = [statement]
    if isinstance(statement, ast.FunctionDef):
        if any(isinstance(node, ast.Global) for node in ast.walk(statement)):
            return False
        evaluated = [statement.args, *statement.decorator_list]
    elif isinstance(statement, ast.ClassDef):
        members = (each for each in statement.body if meaning(each))
        if statement.keywords or not all(bound_name(each) and _only_binds(each) for each in members):
            return False
        evaluated = [*statement.bases, *statement.decorator_list]
    elif any(
        isinstance(node, ast.Subscript) for node in ast.walk(getattr(statement, "value", None) or ast.Pass())
    ):
        return False  # it may read what another statement changes
    calls = [node for part in evaluated for node in ast.walk(part) if isinstance(node, ast.Call)]
    return {*map(_called, [*calls, *getattr(statement, "decorator_list", ())])} <= PURE


def _called(node: ast.AST) -> str:
    """The last name of a call or of a decorator: `curve` for `localformer.curve`."""
    return ast.unparse(node.func if isinstance(node, ast.Call) else node).rpartition(".")[2]


def _is_curve(nodes: list[ast.AST]) -> bool:
    return any(_called(each) == "curve" for node in nodes for each in getattr(node, "decorator_list", ()))


class _Mentions(NamedTuple):
    variables: set[str]  # of the code's own module
    others: set[str]  # attributes and imported names, which may be of another module
    texts: set[str]  # strings, which may be the names of models


def _mentions(nodes: list[ast.AST]) -> _Mentions:
    found, waiting = _Mentions(set(), set(), set()), list(nodes)
    lookups = 0  # of a model whose name is not written out
    for node in waiting:  # the list grows
        waiting += [] if is_docstring(node) else ast.iter_child_nodes(node)
        match node:
            case ast.Attribute(value=ast.Name(id="sys"), attr="modules") | ast.Name(id="eval" | "exec"):
                found.others.add(COMPUTED)
            case ast.Call(func=ast.Name(id="vars"), args=[]):
                found.others.add(COMPUTED)
            case ast.Name(id=word):
                found.variables.add(word)
            case ast.Attribute(attr=word) | ast.keyword(arg="metaclass" as word) | ast.FunctionDef(name=word):
                found.others.add(word)
            case ast.alias(name=word) | ast.ImportFrom(module=str(word)):
                found.others.update(word.split("."))
            case ast.Constant(value=str(text)):
                found.texts.add(text.partition(".")[0])  # without timm's tag
        match node:
            case ast.Name(id=word) | ast.Attribute(attr=word) | ast.alias(name=word, asname=str()):
                lookups += word in LOOKUPS
            case ast.Call(args=[ast.Constant(), *_]):
                lookups -= _called(node) in LOOKUPS
    found.others.update([COMPUTED] * lookups)
    return found
