"""The latest steps of the main loop, for `steptime watch`."""

from __future__ import annotations

from collections import Counter, deque

from otel_steptime.fold.finished import Batch
from otel_steptime.fold.tree import Node
from otel_steptime.sinks.progress import Window
from otel_steptime.stats.totals import Recent

_POINTS = 40


class RecentSteps:
    def __init__(self) -> None:
        self._loop: Node | None = None
        self._window = Window()
        self._fetched = 0  # in this pass
        self._last_number: int | None = None  # by the loader's length
        self._parts: dict[Node, int] = {}
        self._history: deque[float] = deque(maxlen=_POINTS)
        self._latest: Recent | None = None

    def take(self, batch: Batch) -> None:
        for step in batch.steps:
            node = step.section.node
            if not step.completed or (node.in_chore and self._loop and not self._loop.in_chore):
                continue
            if node is not self._loop:
                if self._loop and self._loop.name != node.name:
                    self._window, self._parts = Window(), {}
                    self._history.clear()
                self._loop = node
            self._window.add(step)
            self._fetched = len(step.batches) + self._fetched * ("epoch_start" not in step.readings)
            if step.batches and (length := step.batches[0][0].length):
                left = -((self._fetched - length) // len(step.batches))
                self._last_number = step.id.number + 1 + left
            parts = self._parts
            for part, spent in step.parts.items():
                parts[part] = parts.get(part, 0) + spent

    def figures(self) -> Recent | None:
        """Of the steps since the last call. If there were none, that call's."""
        window, loop = self._window, self._loop
        if window.steps and loop:
            info, split = window.info(), Counter[str]()
            for part, spent in self._parts.items():
                if part.parent is not None and part.parent.name == loop.name:
                    split[part.name] += spent
            rates = {k.removesuffix("_per_s"): v for k, v in info.items() if k.endswith("_per_s")}
            rates = {unit: rate for unit, rate in rates.items() if rate < float("inf")}
            self._history.append(next(iter(rates.values()), 0.0))
            self._latest = Recent(
                loop.name,
                int(info["step"]),
                window.last_number or self._last_number,
                info["step_s"],
                rates,
                {name: ns / window.steps / 1e9 for name, ns in split.most_common(8)},
                list(self._history),
            )
            self._window, self._parts = Window(), {}
        return self._latest
