"""Adds one loop's steps to its totals."""

from __future__ import annotations

import itertools
import math
import sys
from dataclasses import replace
from operator import add, truediv
from typing import Any

from otel_steptime.aggregate.batch import StepColumns
from otel_steptime.aggregate.distribution import Distribution
from otel_steptime.aggregate.path_tree import PathNode
from otel_steptime.aggregate.slowest_steps import Receipts, SlowestSteps, readings_with_workers
from otel_steptime.aggregate.step_reservoir import StepReservoir
from otel_steptime.aggregate.totals import (
    OWN_COUNT,
    HistoryBucket,
    LoaderTotals,
    LoopTotals,
    PartTotals,
    Path,
    UnitTotals,
)
from otel_steptime.aggregate.trial_totals import TrialAccumulator
from otel_steptime.record.batch_timing import BatchTiming
from otel_steptime.record.readings import PEAK_MEMORY

MAX_BUCKETS = 256
_MAX_LOADER_PARTS = 128


class LoopAccumulator:
    """Keeps one loop's running totals: times, throughput, history and slowest steps."""

    def __init__(self, first: StepColumns, receipts: Receipts) -> None:
        node, start_ns = first.node, first.start_ns[0]
        self.order = node.order
        self.running_totals = LoopTotals(first.loop, node.path, start_ns, start_ns)
        self._parts: dict[Path, PartTotals] = {}  # a loop may run under several sections
        self._warmup_parts: dict[Path, PartTotals] = {}
        self._orders: dict[Path, int] = {}
        self._bucket_steps = 1
        self._reservoir = StepReservoir()
        self._slowest = SlowestSteps(receipts)
        self._loader_parts: dict[Path, int] = {}
        self._steady_sampled = 0
        self._trials = TrialAccumulator(first.ids[0].number)

    def add(self, steps: StepColumns) -> None:
        totals = self.running_totals
        count = len(steps.ids)
        if steps.work[0].begins_trial:
            self._trials.begin(steps.ids[0].number, totals)
        totals.steps += count
        totals.warmup += count if steps.warmup else 0
        totals.counted += 0 if steps.sampled else count
        totals.total_ns += sum(steps.duration_ns)
        totals.first_ns = min(totals.first_ns, steps.start_ns[0])
        totals.last_ns = max(totals.last_ns, steps.start_ns[-1] + steps.duration_ns[-1])
        depth = len(steps.node.path)
        for node in steps.parts:  # they are shown in the order first seen
            if node.path[depth:] not in self._parts:
                self._parts[node.path[depth:]] = PartTotals(node.path[depth:], node.category)
                self._orders[node.path[depth:]] = node.order
        if steps.failed:
            totals.failed += count
        elif not steps.completed:
            totals.interrupted += count
        else:
            self._add_completed(steps)

    def keep_examples(self, steps: StepColumns) -> None:
        """Offer steps that have been added to the slowest steps and to the sample."""
        if steps.completed and not steps.warmup:
            self._slowest.offer(steps)
            if steps.sampled:
                self._reservoir.offer(steps)

    def mutable_parts(self, columns: list[StepColumns]) -> list[object]:
        """Return the parts of the totals that adding these steps changes, for a `Savepoint`."""
        totals = self.running_totals
        paths = {
            node.path[len(steps.node.path) :]
            for steps in columns
            for node in (*steps.parts, *steps.device_ns)
        }
        sections = [
            by_path[path]
            for by_path in (self._parts, self._warmup_parts)
            for path in paths
            if path in by_path
        ]
        parts: list[object] = [self, totals, totals.history, totals.origins, self._trials.starts]
        parts += totals.units, *totals.units.values(), self._parts, self._warmup_parts, *sections
        for times in (totals.step, totals.data, totals.other, *[part.times for part in sections]):
            parts += times, times.pending
        for bucket in totals.history[-1:]:
            parts += bucket, bucket.parts, bucket.readings
        if totals.loader:
            parts += totals.loader, self._loader_parts
        return parts

    def _add_completed(self, steps: StepColumns) -> None:
        totals = self.running_totals
        totals.completed_ns = (totals.completed_ns or 0) + sum(steps.time_ns)
        self._count_work(steps, "steps", [1] * len(steps.ids))
        for name, amounts in steps.counts.items():
            self._count_work(steps, name, amounts)
        for name in steps.work[0].uncounted:
            self._count_work(steps, name, None)
        if steps.warmup:
            return self._add_warmup_times(steps)
        self._add_times(steps)
        self._add_to_history(steps)
        if steps.sampled:
            self._steady_sampled += len(steps.ids)
        if batches := [batch for work in steps.work for batch in work.batches]:
            self._add_batches(steps, batches)

    def _count_work(self, steps: StepColumns, name: str, amounts: list[float] | None) -> None:
        """Add the steps' work in one unit. `amounts` is None if it could not be counted."""
        totals = self.running_totals
        steady = not steps.warmup
        unit = totals.units.get(name) or totals.units.setdefault(name, UnitTotals())
        origins = dict(steps.work[0].origins)
        if name != "steps" and (name not in totals.origins or (origins and steps.sampled)):
            totals.origins[name] = origins.get(name, OWN_COUNT)
        unit.steady_steps += len(steps.ids) if steady else 0
        if amounts is None:
            unit.unknown_ns += sum(steps.time_ns)
            unit.steady_unknown_ns += sum(steps.time_ns) if steady else 0
            return
        unit.work += sum(amounts)
        if not steady:
            return
        unit.steady_work += sum(amounts)
        length = math.hypot(*amounts)
        unit.steady_squares = min(unit.steady_squares + length * length, sys.float_info.max)
        work = [amount * 1e9 for amount in itertools.compress(amounts, steps.time_ns)]
        if rates := list(map(truediv, work, filter(None, steps.time_ns))):
            unit.min_rate = min(rates if unit.min_rate is None else [unit.min_rate, min(rates)])
            unit.max_rate = max(unit.max_rate or 0, max(rates))

    def _add_warmup_times(self, steps: StepColumns) -> None:
        """Keep the warm-up's section times, in case the loop ends before any steady step."""
        if self.running_totals.step.count or self.running_totals.step.pending:
            return
        for node, times in steps.parts.items():
            path = node.path[len(steps.node.path) :]
            part = self._warmup_parts.setdefault(path, PartTotals(path, node.category))
            part.times.pending += times

    def _add_times(self, steps: StepColumns) -> None:
        """Add steady steps to the distributions of the step, the data wait and each section."""
        totals = self.running_totals
        depth = len(steps.node.path)
        totals.step.pending += steps.time_ns
        _add(totals.other, steps.other_ns, estimated=bool(steps.estimated))
        if steps.data_ns is not None:
            estimated = any(node.name == "data" for node in steps.estimated)
            _add(totals.data, steps.data_ns, estimated=estimated)
        by_path: dict[Path, tuple[PathNode, list[int]]] = {}
        for node, times in steps.parts.items():
            if (path := node.path[depth:]) in by_path:  # it has two categories
                times = list(map(add, by_path[path][1], times))
            by_path[path] = node, times
        for path, (node, times) in by_path.items():
            _add(self._parts[path].times, times, estimated=node in steps.estimated)
        for node, times in steps.device_ns.items():
            if part := self._parts.get(node.path[depth:]):
                part.device_ns += sum(times)
                part.starved_ns += sum(steps.starved_ns[node])

    def _add_to_history(self, steps: StepColumns) -> None:
        children = [(node, ns) for node, ns in steps.parts.items() if node.parent is steps.node]
        first = 0
        while first < len(steps.ids):
            bucket = self._bucket(steps.ids[first].number)
            last = min(len(steps.ids), first + self._bucket_steps - bucket.steps)
            times = steps.time_ns[first:last]
            bucket.steps += len(times)
            bucket.total_ns += sum(times)
            if (longest := max(times)) > bucket.max_ns:
                bucket.max_ns = longest
                bucket.max_step = steps.ids[first + times.index(longest)].number
            bucket.work = min(bucket.work + sum(steps.amounts[first:last]), 1e300)
            for name, amount in readings_with_workers(steps, first, last).items():
                if name != PEAK_MEMORY:
                    bucket.readings[name] = bucket.readings.get(name, 0) + amount
            for node, spent in children:
                bucket.parts[node.name] = bucket.parts.get(node.name, 0) + sum(spent[first:last])
            first = last

    def _add_batches(self, steps: StepColumns, batches: list[BatchTiming]) -> None:
        """Add how long the loader took to make the steps' batches, and in which parts."""
        totals = self.running_totals
        latest = batches[-1].loader
        parts = self._loader_parts
        loader = totals.loader = totals.loader or LoaderTotals(latest.workers, latest.batch_size)
        loader.workers, loader.persistent = latest.workers, latest.persistent
        loader.tensors, loader.batch_bytes = latest.tensors, latest.batch_bytes
        loader.length, loader.is_stream = latest.length, latest.is_stream
        loader.has_own_generator = latest.has_own_generator
        loader.batches += len(batches)
        for batch in batches:
            loader.time_ns += batch.time_ns
            loader.cpu_ns += batch.cpu_ns
            loader.core_wait_ns += batch.core_wait_ns
            loader.disk_bytes += batch.disk_bytes
        timed = [part for batch in batches for part in batch.parts.items()]
        # With no workers, the dataset's sections are the step's own.
        depth = len(steps.node.path)
        for node, spent in steps.parts.items():
            if node.path[depth] == "data" and (path := node.path[depth + 1 :]):
                timed += [
                    (batch.loader.items_path + path, ns // len(work.batches))
                    for ns, work in zip(spent, steps.work, strict=True)
                    for batch in work.batches
                    if batch.worker is None and batch.parts
                ]
        for path, ns in timed:
            if path in parts or len(parts) < _MAX_LOADER_PARTS:
                parts[path] = parts.get(path, 0) + ns

    def distributions(self) -> list[Distribution]:
        totals = self.running_totals
        parts = [*self._parts.values(), *self._warmup_parts.values()]
        return [totals.step, totals.data, totals.other, *[part.times for part in parts]]

    def _bucket(self, number: int) -> HistoryBucket:
        """Return the history bucket for the next step. A full history is merged in pairs."""
        history = self.running_totals.history
        if history and history[-1].steps < self._bucket_steps:
            return history[-1]
        if len(history) >= MAX_BUCKETS:
            history = list(map(_merged_buckets, history[::2], history[1::2]))
            self.running_totals.history = history
            self._bucket_steps *= 2
        history.append(HistoryBucket(number))
        return history[-1]

    def totals(self) -> LoopTotals:
        """Return a copy of the totals, which later steps do not change."""
        totals = self.running_totals
        parts = [self._parts[path] for path in sorted(self._parts, key=self._orders.__getitem__)]
        readings: dict[str, float] = {}
        for bucket in totals.history:
            for name, amount in bucket.readings.items():
                readings[name] = readings.get(name, 0) + amount
        warmup_parts = () if totals.history else self._warmup_parts.values()
        growing = [
            replace(last, parts=dict(last.parts), readings=dict(last.readings))
            for last in totals.history[-1:]
        ]
        return replace(
            totals,
            step=totals.step.copy(),
            data=totals.data.copy(),
            other=totals.other.copy(),
            parts=[
                replace(p, times=p.times.copy()) for p in parts if p.times.count or p.times.pending
            ],
            units={name: replace(unit) for name, unit in totals.units.items()},
            readings={name: round(amount) for name, amount in readings.items()},
            loader=totals.loader and self._loader_totals(totals.loader),
            sample=self._reservoir.steps(),
            origins=dict(totals.origins),
            history=totals.history[:-1] + growing,
            slowest=self._slowest.steps(),
            trials=self._trials.trials(totals),
            warmup_parts=[replace(part, times=part.times.copy()) for part in warmup_parts],
        )

    def _loader_totals(self, seen: LoaderTotals) -> LoaderTotals:
        """Scale the loader's totals up, assuming that unsampled steps had similar batches."""
        step = self.running_totals.step
        scale = (step.count + len(step.pending)) / max(1, self._steady_sampled)
        names = ("batches", "time_ns", "cpu_ns", "core_wait_ns", "disk_bytes")
        scaled: dict[str, Any] = {name: round(getattr(seen, name) * scale) for name in names}
        return replace(seen, parts=list(self._loader_parts.items()), **scaled)


def _add(times: Distribution, values: list[int], *, estimated: bool) -> None:
    if estimated:
        times.add_estimates(values)
    else:
        times.pending += values


def _merged_buckets(first: HistoryBucket, second: HistoryBucket) -> HistoryBucket:
    worst = second if second.max_ns > first.max_ns else first
    names = {**first.parts, **second.parts}
    readings = {**first.readings, **second.readings}
    return HistoryBucket(
        first.first_step,
        first.steps + second.steps,
        first.total_ns + second.total_ns,
        worst.max_ns,
        worst.max_step,
        {name: first.parts.get(name, 0) + second.parts.get(name, 0) for name in names},
        first.work + second.work,
        {name: first.readings.get(name, 0) + second.readings.get(name, 0) for name in readings},
    )
