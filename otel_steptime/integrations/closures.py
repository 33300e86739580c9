"""An optimizer's closure runs forward and backward, which are not the optimizer's time."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


class _Closure:
    """Stands in for a closure, with its arguments, attributes and signature."""

    def __init__(self, closure: Any, around: Callable[[Callable[[], Any]], Any]) -> None:
        vars(self).update(__wrapped__=closure, _around=around)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(functools.partial(self.__wrapped__, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return next, (iter([self.__wrapped__]),)  # a copy is the job's closure alone


def with_closure_wrapped(
    args: tuple[Any, ...], kwargs: dict[str, Any], around: Callable[[Callable[[], Any]], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments of an optimizer's `step`, with `around` about its closure. None without one."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _Closure(kwargs["closure"], around)}
    for index, value in enumerate(args[1:], 1):
        if callable(value) and _is_closure(value, type(args[0]), index):
            return (*args[:index], _Closure(value, around), *args[index + 1 :]), kwargs
    return None


def _is_closure(value: object, optimizer_class: Any, index: int) -> bool:
    """Other things can be called too, such as a model."""
    if inspect.isroutine(value) or isinstance(value, functools.partial):
        return True
    return list(inspect.signature(optimizer_class.step).parameters)[index:][:1] == ["closure"]
