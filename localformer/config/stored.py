"""Typed settings back from the plain values that `dataclasses.asdict` made of them."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, get_args

from localformer.config.schema import SCHEMAS


def from_settings(settings: Mapping[str, Any]) -> Any:
    return _build(SCHEMAS[settings["task"]], settings)


def _build(kind: Any, value: Any) -> Any:
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{f.name: _build(f.type, value[f.name]) for f in fields(kind) if f.name in value})
    if isinstance(value, dict) and get_args(kind):
        return {key: _build(get_args(kind)[1], item) for key, item in value.items()}
    return value
