"""Dataclasses to JSON values and back. What comes back is checked against the annotations."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
Loader = Callable[[Any], Any]


class MalformedError(ValueError):
    """The data does not have the shape of the class."""


def dump(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: dump(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else dump(item) for item in value]
    return value


def load(kind: type[T], data: Any) -> T:
    """Unknown keys are ignored, so that a later release may add some."""
    try:
        result: T = _loader(kind)(data)  # type: ignore[arg-type]
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise MalformedError(str(error)) from None
    return result


@functools.cache
def _loader(kind: Any) -> Loader:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _dataclass_loader(kind)
    if origin in (types.UnionType, typing.Union):
        present = _loader(arguments[0])
        return lambda data: None if data is None else present(data)
    if kind == dict[int, list[int]]:  # a sketch's buckets, which are most of what ranks send
        return lambda data: {int(key): [int(a), int(b)] for key, (a, b) in data.items()}
    if origin in (dict, Mapping):
        key, item = _loader(arguments[0]), _loader(arguments[1])
        return lambda data: {key(name): item(each) for name, each in data.items()}
    if origin is tuple and arguments[-1] is not ...:
        items = [_loader(argument) for argument in arguments]
        return lambda data: tuple([f(each) for f, each in zip(items, data, strict=True)])
    if origin in (list, tuple):
        item = _loader(arguments[0])
        return lambda data: origin(map(item, _exactly(list, data)))
    if kind in (str, bool):
        return functools.partial(_exactly, kind)
    if kind is int:
        return int
    return _finite if kind is float else lambda data: data


def _dataclass_loader(kind: Any) -> Loader:
    fields = {name: _loader(hint) for name, hint in typing.get_type_hints(kind).items()}
    required = [
        field.name
        for field in dataclasses.fields(kind)
        if field.default is field.default_factory is dataclasses.MISSING
    ]

    def load_fields(data: Any) -> Any:
        if missing := [name for name in required if name not in _exactly(dict, data)]:
            raise ValueError(f"the key {missing[0]!r} is missing")
        return kind(**{name: fields[name](item) for name, item in data.items() if name in fields})

    return load_fields


def _exactly(kind: type, data: Any) -> Any:
    if not isinstance(data, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(data).__name__}")
    return data


def _finite(data: Any) -> float:
    number = data if type(data) is int else float(data)
    if not math.isfinite(number):
        raise ValueError(f"{data} is not a finite number")
    return number
