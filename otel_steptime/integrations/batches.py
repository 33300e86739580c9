"""Stands in for a DataLoader's iterator, to time each fetch."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Iterator
from threading import get_ident
from typing import TYPE_CHECKING, Any

from otel_steptime import torch_state
from otel_steptime.diagnostics import guard
from otel_steptime.integrations.patches import hide_our_frame
from otel_steptime.process import process
from otel_steptime.record import values
from otel_steptime.record.remarks import Remark
from otel_steptime.record.tape import Edge, Fact, Kind

if TYPE_CHECKING:
    from otel_steptime.integrations.phases import Phases

_ITER_GAP_NS = 5_000_000
_GUARD = guard("the automatic instrumentation")


class LoaderIds:
    """Numbers that are never used twice, as `id()` may be."""

    def __init__(self) -> None:
        self.fresh = itertools.count(1)
        self._known: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def of(self, loader: Any) -> int:
        with _GUARD:
            return self._known.setdefault(loader, next(self.fresh))
        return 0


class Batches(Iterator[Any]):
    _phases: Phases
    _made: tuple[Edge, int, int] | None  # until the first fetch: when `iter()` began and ended
    _ids: tuple[int, int]  # of its loader and of this pass
    _ended = True  # until it is set up

    def __init__(self, phases: Phases, loader: Any, iterator: Any, began: Edge) -> None:
        made = began, process.recorder.clock() if process.recorder else 0, phases.begun
        ids = phases.loader_ids.of(loader), next(phases.loader_ids.fresh)
        vars(self).update(_phases=phases, _iterator=iterator, _made=made, _ids=ids, _ended=False)

    def __next__(self) -> Any:
        phases, made, began = self._phases, self._made, None
        if made and process.recorder:  # iter() is part of the first wait, if that follows it
            follows = process.recorder.clock() - made[1] < _ITER_GAP_NS and made[2] == phases.begun
            self._made, began = None, made[0] if follows else None
        entered = not torch_state.compiling() and phases.enter("data", began=began)
        try:
            batch = next(self._iterator)
            if entered:
                gradients, size = sys.modules["torch"].is_grad_enabled(), values.batch_size(batch)
                phases.leave(fact=Fact(Kind.FETCH, gradients, size, *self._ids, bool(made)))
        except BaseException as error:
            hide_our_frame(error)
            if entered and isinstance(error, StopIteration):
                self._ended = True
                phases.leave(None, self._end(ran_out=True), happened=False)
            elif entered:
                phases.leave(error)
            raise
        for watcher in phases.watchers[-1:] if entered else ():
            with _GUARD:
                watcher.fetched(batch)
        return batch

    def _end(self, *, ran_out: bool) -> Fact:
        return Fact(Kind.PASS_ENDED, source=self._ids[0], pass_id=self._ids[1], ran_out=ran_out)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self._iterator)

    def __len__(self) -> int:
        return len(self._iterator)

    def __repr__(self) -> str:
        return repr(self._iterator)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._iterator.__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._iterator, name, value)

    def __del__(self) -> None:
        if not self._ended and process.recorder and process.recorder.inferring == get_ident():
            with _GUARD:
                Remark(self._end(ran_out=False)).post()
