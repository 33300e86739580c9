"""Tells whose attributes can be read without running any of the job's code."""

from __future__ import annotations

from types import ModuleType


def has_plain_attributes(kind: type) -> bool:
    """Whether its instances have an ordinary `__dict__`, and are no modules or classes."""
    if issubclass(kind, ModuleType | type):
        return False
    found = next(
        (vars(each)["__dict__"] for each in kind.__mro__ if "__dict__" in vars(each)), None
    )
    return type(found).__name__ == "getset_descriptor"
