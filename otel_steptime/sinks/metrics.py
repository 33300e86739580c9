"""OpenTelemetry metrics of every step, with a bounded number of series."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container
from typing import Any

from opentelemetry.context import Context
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import INVALID_SPAN, set_span_in_context

from otel_steptime import attributes as names
from otel_steptime.fold.finished import Batch
from otel_steptime.fold.tree import FOLDED, Node
from otel_steptime.stats.totals import Identity

_MAX_LOOPS, _MAX_PATHS, _MAX_UNITS = 8, 64, 8
_BUCKETS_S = [round(0.001 * 2 ** (half / 2), 5) for half in range(37)]  # from 1 ms to 4 minutes
# Given a span, the SDK draws from the job's `random`. An empty context means the current one.
_NO_SPAN = set_span_in_context(INVALID_SPAN, Context())


class _Bounded:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._known: set[object] = set()

    def admits(self, key: object) -> bool:
        if len(self._known) < self._limit:
            self._known.add(key)
        return key in self._known


class MetricsSink:
    def __init__(
        self,
        provider: MeterProvider,
        identity: Callable[[], Identity],
        ranks: Container[int],
        peak_flops: Callable[[], float | None],
    ) -> None:
        meter = provider.get_meter("otel_steptime")
        self._duration = meter.create_histogram(
            "steptime.step.duration",
            "s",
            "A completed step's time, without pauses",
            explicit_bucket_boundaries_advisory=_BUCKETS_S,
        )
        self._time = meter.create_counter("steptime.section.time", "s", "Time in a step's section")
        self._work = meter.create_counter("steptime.work", "", "What the steps have counted")
        self._mfu = meter.create_gauge("steptime.mfu", "", "FLOP/s over the device's peak")
        self._memory = meter.create_gauge("steptime.memory.peak", "By", "The device's peak so far")
        self._identity, self._ranks, self._peak_flops = identity, ranks, peak_flops
        self._loops, self._paths = _Bounded(_MAX_LOOPS), _Bounded(_MAX_PATHS)
        self._units = _Bounded(_MAX_UNITS)

    def take(self, batch: Batch) -> None:
        identity = self._identity()
        if identity.rank not in self._ranks:
            return
        own: dict[str, Any] = {names.RUN_ID: identity.run_id or "", names.RANK: identity.rank}
        by_loop = defaultdict(list)
        for step in batch.steps:
            if step.completed:
                by_loop[step.id.loop if self._loops.admits(step.id.loop) else FOLDED].append(step)
        for loop, steps in by_loop.items():
            labels: dict[str, Any] = {**own, names.LOOP: loop}
            times: defaultdict[Node, int] = defaultdict(int)
            work: defaultdict[str, float] = defaultdict(float)
            for step in steps:
                self._duration.record(step.time_ns / 1e9, labels, _NO_SPAN)
                for node, spent in step.parts.items():
                    times[node] += spent
                for unit, amount in step.counts.items():
                    work[unit] += amount
            self._add_times(times, loop, labels)
            for unit in filter(self._units.admits, work):
                self._work.add(work[unit], {**labels, names.UNIT: unit}, _NO_SPAN)
            counted = [s for s in steps if "flops" in s.counts and s.time_ns and not s.warmup]
            if counted and (peak := self._peak_flops()):
                seconds = sum(step.time_ns for step in counted) / 1e9
                flops = sum(step.counts["flops"] for step in counted)
                self._mfu.set(flops / seconds / peak, labels, _NO_SPAN)
            if peak_bytes := steps[-1].readings.get("peak_memory_bytes"):
                self._memory.set(peak_bytes, own, _NO_SPAN)

    def _add_times(self, times: dict[Node, int], loop: str, labels: dict[str, Any]) -> None:
        series: Counter[tuple[str, str]] = Counter()
        for node, spent in times.items():
            if self._paths.admits(node):
                series[names.join_path(node.path), node.category] += spent
            elif node.parent and node.parent.name == loop:  # deeper ones are in their parent's time
                series[names.join_path([loop, FOLDED]), "other"] += spent
        for (path, category), spent in series.items():
            place = {names.PATH: path, names.CATEGORY: category}
            self._time.add(spent / 1e9, {**labels, **place}, _NO_SPAN)
