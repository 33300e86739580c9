"""Finds a dataset's own generator of random numbers, which a loader's workers would all copy.

PyTorch seeds only the global generators in each worker. We look without running the job's code.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from types import FunctionType

from otel_steptime._util.attributes import has_plain_attributes

_GENERATORS = {"Generator", "RandomState", "Random"}  # NumPy's, PyTorch's and Python's
_DRAWING_METHODS = ("__getitem__", "__iter__", "__call__")
_MAX_ATTRIBUTES = 32


def has_own_generator(value: object, depth: int = 3) -> bool:
    """Whether this is a generator of random numbers, or can reach one in a few steps."""
    if type(value).__name__ in _GENERATORS:
        return True
    return depth > 0 and any(has_own_generator(each, depth - 1) for each in _within_reach(value))


def _within_reach(value: object) -> Iterator[object]:
    """Yield the object's attributes, and the globals and class attributes that it draws from."""
    if not has_plain_attributes(type(value)):
        return
    attributes = object.__getattribute__(value, "__dict__")
    yield from itertools.islice(attributes.values(), _MAX_ATTRIBUTES)
    for method_name in _DRAWING_METHODS:
        method = inspect.getattr_static(type(value), method_name, None)
        if type(method) is FunctionType:
            for name in method.__code__.co_names:
                yield vars(type(value)).get(name, method.__globals__.get(name))
