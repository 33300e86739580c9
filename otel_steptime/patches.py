"""Replaces attributes of other libraries, once they are imported, in a way that can be undone."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from otel_steptime.diagnostics import guard
from otel_steptime.imports import own_imports

_MISSING = object()


class Patches:
    """Also a finder on `sys.meta_path`: a script may set variables before it imports torch."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._waiting: dict[str, Callable[[Any], None]] = {}

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        own, original = vars(owner).get(name, _MISSING), getattr(owner, name)
        wrapper = functools.wraps(original)(make(original))
        if isinstance(owner, ModuleType):  # `pickle` finds a function by its module and name
            wrapper.__module__ = owner.__name__
        setattr(owner, name, wrapper)

        def undo() -> None:
            if vars(owner).get(name) is wrapper:  # else another library has wrapped ours since
                delattr(owner, name) if own is _MISSING else setattr(owner, name, own)

        self.on_undo(undo)

    def on_undo(self, function: Callable[[], object]) -> None:
        self._undo.append(function)

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        if name in sys.modules:
            _apply(patch, sys.modules[name])
            return
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
            self.on_undo(lambda: sys.meta_path.remove(self))
        self._waiting[name] = patch

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        patch = self._waiting.pop(name, None)
        if patch is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._waiting[name] = patch  # libraries also look for a module without importing it
        loader: Any = spec.loader if spec else None
        if hasattr(loader, "exec_module"):

            def exec_module(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                if self._waiting.pop(name, None):
                    _apply(patch, module)

            loader.exec_module = exec_module
        return spec

    def undo(self) -> None:
        self._waiting.clear()
        while self._undo:
            self._undo.pop()()


class InstanceOnly:
    """A tensor's method that the class still gives out unwrapped.

    `__torch_function__` and torch.compile look the method up there, and know it by its identity.
    """

    def __init__(self, original: Any, wrapper: Any) -> None:
        self._original = original
        self._wrapper = wrapper
        self._named = FunctionType(
            wrapper.__code__, wrapper.__globals__, closure=wrapper.__closure__
        )
        functools.update_wrapper(self._named, original)

    def __get__(self, tensor: Any, kind: type | None = None) -> Any:
        if tensor is None:
            return self._original
        # While it traces a subclass, torch.compile would look the name up on the class, and fail.
        tracing = sys.modules["torch.compiler"].is_compiling()
        return (self._wrapper if tracing else self._named).__get__(tensor, kind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


def _apply(patch: Callable[[Any], None], module: Any) -> None:
    with guard(f"instrumenting {module.__name__}"), own_imports():
        patch(module)
