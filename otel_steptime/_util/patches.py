"""Replaces attributes of other libraries, once they are imported, in a way that can be undone."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from otel_steptime._util import torch_state
from otel_steptime._util.diagnostics import guard, hide_our_frame
from otel_steptime._util.imports import own_imports
from otel_steptime._util.proxy import pickled_as

_MISSING = object()

# Runs after a wrapped call. It gets (result, None), or (None, error) if the call raised.
After = Callable[[Any, BaseException | None], object]
# Runs before a wrapped call, with its arguments. It returns what to run afterwards, if anything.
Before = Callable[..., After | None]


def around(original: Callable[..., Any], before: Before) -> Callable[..., Any]:
    """Return a wrapper that runs our code before and after each call of `original`.

    `before` gets the call's arguments, and may return an `After`. That is usually a closure, which
    carries whatever it needs from before the call:

        def before(model, *args, **kwargs):
            started = clock()
            return lambda result, error: print(clock() - started)

    The job gets the original's result or exception, and the traceback has no frame of ours.
    Neither function runs while torch.compile traces the call. If a signal handler raises inside
    the `After`, it is called again with that exception, so it must be safe to repeat.

    Write a wrapper by hand only if it changes the arguments or the result, or if it is on a hot
    path that cannot afford two more calls. It must then call `hide_our_frame` itself.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        after = None if torch_state.compiling() else before(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
            if after is not None:
                after(result, None)
        except BaseException as error:
            hide_our_frame(error)
            if after is not None:
                after(None, error)
            raise
        return result

    return wrapper


class _Replacement(NamedTuple):
    owner: Any
    name: str
    original: object  # `_MISSING` if the owner only inherited the attribute
    ours: object


class Patches:
    """A set of replaced attributes that can be suspended, resumed and undone together.

    It is also a finder on `sys.meta_path`, so that it can patch a module once the job imports it.
    We never import torch first, since a script may set environment variables before it does.
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._replaced: list[_Replacement] = []
        self._waiting: dict[str, list[Callable[[Any], object]]] = {}

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace `owner.name` with `make(original)`, keeping its name and docstring."""
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(make(original))
        if isinstance(owner, ModuleType):  # `pickle` finds a function by its module and name
            wrapper.__module__ = owner.__name__
        self._set(owner, name, wrapper)

    def call_around(self, owner: Any, name: str, before: Before) -> None:
        """Replace `owner.name` with `around(original, before)`."""
        self.wrap(owner, name, lambda original: around(original, before))

    def call_around_each(self, owner: Any, names: Sequence[str], before: Before) -> None:
        """Like `call_around`, for those of the names that the installed version has."""
        for name in names:
            if hasattr(owner, name):
                self.call_around(owner, name, before)

    def call_before(self, owner: type, name: str, listener: Callable[[Any], None]) -> None:
        """Call `listener(instance)` before each call of a method. Its errors become a warning."""
        failure = guard(f"looking at {owner.__name__}.{name}")

        def before(instance: Any, *args: Any, **kwargs: Any) -> None:
            with failure:
                listener(instance)

        self.call_around(owner, name, before)

    def wrap_jobs_method(self, owner: type, name: str, make: Callable[[Any], Any]) -> None:
        """Like `wrap`, for a class that may be the script's own.

        cloudpickle and dill save such a class with its methods, so the wrapper pickles as the
        original.
        """
        original = getattr(owner, name)
        wrapper = _PickledAsOriginal(make(original))
        wrapper.original = original

        def method(*args: Any, **kwargs: Any) -> Any:  # it refers to nothing else of ours
            try:
                return wrapper(*args, **kwargs)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        # The copy has none of our globals, which dill would save with it.
        bare = FunctionType(method.__code__, {"__name__": __name__}, closure=method.__closure__)
        self._set(owner, name, functools.wraps(original)(bare))

    def _set(self, owner: Any, name: str, value: object) -> None:
        replaced = _Replacement(owner, name, vars(owner).get(name, _MISSING), value)
        setattr(owner, name, value)
        self._replaced.append(replaced)

    def suspend(self) -> None:
        """Put the originals back, until `resume`."""
        for owner, name, original, ours in reversed(self._replaced):
            _exchange(owner, name, ours, original)

    def resume(self) -> None:
        for owner, name, original, ours in self._replaced:
            _exchange(owner, name, original, ours)

    def on_undo(self, function: Callable[[], object]) -> None:
        self._undo.append(function)

    def when_imported(self, name: str, patch: Callable[[Any], object]) -> None:
        """Call `patch(module)` now if the module is loaded, and else once the job imports it."""
        if name in sys.modules:
            _apply(patch, sys.modules[name])
            return
        if self not in sys.meta_path:
            # New lists, since another thread may be going through the old one.
            sys.meta_path = [self, *sys.meta_path]
            self.on_undo(self._stop_finding)
        self._waiting.setdefault(name, []).append(patch)

    def _stop_finding(self) -> None:
        sys.meta_path = [each for each in sys.meta_path if each is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a module that we wait for, and have its loader patch it once it has run.

        This runs under Python's import lock, so it must import nothing, not even a parent package.
        """
        if name not in self._waiting or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, found), None)
        loader: Any = spec.loader if spec else None
        if hasattr(loader, "exec_module"):
            execute = loader.exec_module  # which may be another finder's hook

            def exec_module(module: Any) -> None:
                execute(module)
                vars(loader).pop("exec_module", None)
                for patch in self._waiting.pop(module.__name__, ()):
                    _apply(patch, module)

            loader.exec_module = exec_module
        return spec

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper that torch.compile never traces.

        It does what `torch.compiler.disable` does, without importing the compiler.
        """
        wrapper = torch_state.without_compiler(function)
        self.when_imported("torch._dynamo", lambda _: torch_state.never_compile(wrapper.__code__))
        return wrapper

    def undo(self) -> None:
        self._waiting.clear()
        self.suspend()
        self._replaced.clear()
        while self._undo:
            self._undo.pop()()


def _exchange(owner: Any, name: str, expected: object, new: object) -> None:
    """Set `owner.name` to `new`, if it is still `expected`."""
    if vars(owner).get(name, _MISSING) is not expected:  # another library has wrapped it since
        return
    if new is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, new)


class _PickledAsOriginal(functools.partial[Any]):
    """A wrapper that pickles as the function that it wraps."""

    original: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self.original)


class InstanceOnly:
    """A descriptor that gives tensors our wrapper of a method, and their class the original.

    `__torch_function__` and torch.compile look the method up on the class, and know it by its
    identity. Some versions of the compiler read the class's dictionary instead, and find this
    object. So it also passes for the original: it has the same class, hash and result.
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

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


def _apply(patch: Callable[[Any], object], module: Any) -> None:
    with guard(f"instrumenting {module.__name__}"), own_imports():
        patch(module)
