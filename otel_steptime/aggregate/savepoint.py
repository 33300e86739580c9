"""Undoes a half-finished update of the totals.

A signal handler may raise between any two of our lines. Totals that had a batch's tokens but not
its time would then show a wrong throughput.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Savepoint:
    """Puts `parts` back as they were if its `with` block raises.

    A part is a dict, an object without `__slots__`, or a list that the block only appends to. What
    a part holds is not saved, unless that is one of the parts too.
    """

    def __init__(self, parts: Iterable[object]) -> None:
        self._lengths: list[tuple[list[Any], int]] = []
        self._copies: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        for part in parts:
            if isinstance(part, list):
                self._lengths.append((part, len(part)))
            else:
                values_by_key = part if isinstance(part, dict) else part.__dict__
                self._copies.append((values_by_key, dict.copy(values_by_key)))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.roll_back()
        self._lengths, self._copies = [], []

    def roll_back(self) -> None:
        """Put the parts back, the first one last. After a finished `with` block it does nothing.

        So it can be called again where a second signal may have interrupted the block's exit.
        """
        for values, length in self._lengths:
            del values[length:]
        for values_by_key, saved in reversed(self._copies):
            for added in values_by_key.keys() - saved.keys():
                del values_by_key[added]
            dict.update(values_by_key, saved)  # a Counter's own method would add
