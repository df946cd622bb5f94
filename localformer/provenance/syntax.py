"""What Python source means, whatever its comments and its formatting."""

import ast


def meaning(node: object) -> str:
    """The syntax tree as text, without docstrings. It has no comments or formatting to begin with.

    `ast.dump` would give each release of Python another digest. They differ in their empty fields, and in the
    empty texts within an f-string.
    """
    if isinstance(node, list):
        return " ".join(filter(None, map(meaning, node)))
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Pass) or is_docstring(node):
        return ""
    if isinstance(node, ast.JoinedStr):
        return f"f({meaning([part for part in node.values if getattr(part, 'value', None) != ''])})"
    parts = {name: meaning(value) for name, value in ast.iter_fields(node) if value is not None}
    return f"{type(node).__name__}({', '.join(f'{name}={text}' for name, text in parts.items() if text)})"


def is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
