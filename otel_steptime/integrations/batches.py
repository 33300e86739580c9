"""Stands in for a DataLoader's iterator, to time each fetch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from otel_steptime.integrations.patches import hide_our_frame
from otel_steptime.timing import current, torch_state
from otel_steptime.timing.device import Boundary

if TYPE_CHECKING:
    from otel_steptime.integrations.probes import Probes

_ITER_GAP_NS = 5_000_000


class Batches(Iterator[Any]):
    _probes: Probes
    _made: tuple[Boundary, int] | None

    def __init__(
        self, probes: Probes, loader: Any, iterator: Any, made: tuple[Boundary, int]
    ) -> None:
        vars(self).update(_probes=probes, _loader=loader, _iterator=iterator, _made=made)

    def __next__(self) -> Any:
        probes, at = self._probes, None
        if self._made and current.recorder:  # iter() is part of the first wait, if that follows it
            at = self._made[0] if current.recorder.clock() - self._made[1] < _ITER_GAP_NS else None
            self._made = None
        entered = not torch_state.compiling() and probes.enter("data", self._loader, at)
        try:
            batch = next(self._iterator)
        except BaseException as error:
            hide_our_frame(error)
            if entered:
                probes.leave(error)
                probes.tell("loader_ended", self._loader)
            raise
        if entered:
            probes.leave()
            probes.tell("fetched", self._loader, batch)
        return batch

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self._iterator)

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._iterator, name, value)

    def __del__(self) -> None:
        self._probes.tell("loader_ended", self._loader)
