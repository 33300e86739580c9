"""Many ranks' totals as one summary. Each rank is read once and let go."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict

from otel_steptime.attributes import join_path
from otel_steptime.stats import model
from otel_steptime.stats.findings import largest_first
from otel_steptime.stats.loop_figures import throughput, work_spread
from otel_steptime.stats.processor import summarize
from otel_steptime.stats.straggler import RankStep, find_straggler, rank_step, waiting_ns
from otel_steptime.stats.totals import (
    Export,
    LoaderTotals,
    LoopTotals,
    Part,
    Path,
    Row,
    SlowStep,
    Totals,
    main_loop,
)

_SLOWEST_KEPT = 256


class Merger:
    """Add the ranks in order. The first gives the report its name, history and notes."""

    def __init__(self) -> None:
        self._pooled = Totals()
        self._rows: dict[tuple[Path, str], Row] = {}
        self._loops: dict[str, _Loop] = {}
        self._hosts: dict[int, str | None] = {}
        self._unfinished: list[int] = []

    def add(self, totals: Totals) -> None:
        totals.settle()
        if not self._hosts:
            self._notes = totals.notes
            self._pooled = dataclasses.replace(
                totals, outside_ns=0, fallbacks={}, export=None, finished=True
            )
        pooled, rank = self._pooled, totals.identity.rank
        self._hosts[rank] = totals.identity.host
        self._unfinished += [] if totals.finished else [rank]
        pooled.wall_ns = max(pooled.wall_ns, totals.wall_ns)
        peaks = filter(None, [pooled.peak_memory_bytes, totals.peak_memory_bytes])
        pooled.peak_memory_bytes = max(peaks, default=None)
        if totals.overhead_ns is not None:
            pooled.overhead_ns = max(pooled.overhead_ns or 0, totals.overhead_ns)
        pooled.outside_ns += totals.outside_ns
        for reason, count in totals.fallbacks.items():
            pooled.fallbacks[reason] = pooled.fallbacks.get(reason, 0) + count
        if totals.export:
            pooled.export = (pooled.export or Export()).plus(totals.export)
        for row in totals.rows:
            key = row.path, row.category
            _add_row(self._rows.get(key) or self._rows.setdefault(key, Row(*key)), row)
        for loop in totals.loops:
            if loop.name not in self._loops:
                self._loops[loop.name] = _Loop(loop)
            self._loops[loop.name].add(rank, loop)

    def summary(self) -> model.Summary:
        pooled, world = self._pooled, self._pooled.identity.world_size
        missing = tuple(rank for rank in range(world) if rank not in self._hosts)
        notes = list(self._notes)
        if missing:
            notes.append(f"No report from {_ranks(missing)}: the figures cover the others only.")
        if self._unfinished:
            notes.append(
                f"Only a snapshot from {_ranks(tuple(self._unfinished))}, which had not ended."
            )
        pooled.rows, pooled.notes = list(self._rows.values()), notes
        pooled.loops = [loop.totals() for loop in self._loops.values()]
        summary = summarize(pooled)
        main = main_loop(pooled.loops)
        steps = self._loops[main.name].steps if main else {}
        stragglers = find_straggler(main, steps, self._hosts) if main else ()
        share = min(1.0, (pooled.data_parallel_size or world) / world)
        return dataclasses.replace(
            summary,
            run=dataclasses.replace(summary.run, missing_ranks=missing),
            loops={name: self._loops[name].of_job(x, share) for name, x in summary.loops.items()},
            findings=largest_first([*stragglers, *summary.findings]),
            ranks=tuple(
                _rank_row(rank, host, steps.get(rank)) for rank, host in self._hosts.items()
            ),
        )


class _Loop:
    def __init__(self, first: LoopTotals) -> None:
        self.steps: dict[int, RankStep] = {}
        self._pooled = LoopTotals(first.name, first.path, 0, 0, history=first.history)
        self._steady = 0
        self._parts: dict[Path, Part] = {}
        self._slowest: dict[int, SlowStep] = {}
        self._rates: defaultdict[str, list[model.Rates]] = defaultdict(list)
        self._overall: defaultdict[str, list[float]] = defaultdict(list)
        self._spreads: dict[str, float] = {}  # the widest, as if the ranks' batches varied together

    def add(self, rank: int, loop: LoopTotals) -> None:
        pooled = self._pooled
        for name in ("steps", "warmup", "failed", "interrupted", "total_ns"):
            setattr(pooled, name, max(getattr(pooled, name), getattr(loop, name)))
        self._steady = max(self._steady, loop.step.count)
        pooled.origins = {**loop.origins, **pooled.origins}
        pooled.readings = dict(Counter(pooled.readings) + Counter(loop.readings))
        pooled.loader = _both_loaders(pooled.loader, loop.loader)
        pooled.step.merge(loop.step)
        pooled.data.merge(loop.data)
        pooled.other.merge(loop.other)
        for part in loop.parts:
            own = self._parts.setdefault(part.path, Part(part.path, part.category))
            own.times.merge(part.times)
            own.device_ns += part.device_ns
            own.starved_ns += part.starved_ns
        for step in loop.slowest:
            self._add_slow_step(dataclasses.replace(step, rank=rank))
        rates, overall = throughput(loop)
        for unit in rates:
            self._rates[unit] += [rates[unit]] if rates[unit].mean is not None else []
            self._overall[unit] += filter(None, [overall[unit]])
        for unit, spread in work_spread(loop).items():
            self._spreads[unit] = max(spread, self._spreads.get(unit, 0.0))
        if loop.step.count:
            self.steps[rank] = rank_step(loop)

    def _add_slow_step(self, step: SlowStep) -> None:
        # All ranks see a slow step. The one that waited least in it is the one that caused it.
        known = self._slowest.get(step.number)
        if known is None:
            self._slowest[step.number] = step
            if len(self._slowest) > _SLOWEST_KEPT:
                del self._slowest[min(self._slowest.values(), key=lambda s: s.time_ns).number]
        elif step.time_ns - waiting_ns(step) > known.time_ns - waiting_ns(known):
            self._slowest[step.number] = dataclasses.replace(
                step,
                trace_id=step.trace_id or known.trace_id,
                timeline=step.timeline or known.timeline,
            )

    def totals(self) -> LoopTotals:
        slowest = sorted(self._slowest.values(), key=lambda step: -step.time_ns)
        return dataclasses.replace(self._pooled, parts=list(self._parts.values()), slowest=slowest)

    def of_job(self, loop: model.Loop, share: float) -> model.Loop:
        """Work adds up across ranks, and steps do not. `share` undoes ranks that share a batch."""

        def combine(unit: str, values: list[float]) -> float | None:
            if not values:
                return None
            mean = sum(values) / len(values)  # the least, where only some ranks run the loop
            return mean if unit == "steps" else max(mean, sum(values) * share)

        rates = {}
        for unit, each in self._rates.items():
            rates[unit] = model.Rates(combine(unit, [rate.mean or 0 for rate in each]))
            if unit == "steps" and each:  # no rank knows the job's work in any one step
                low, high = min(r.min or 0 for r in each), max(r.max or 0 for r in each)
                rates[unit] = model.Rates(rates[unit].mean, low, high)
        overall = {unit: combine(unit, each) for unit, each in self._overall.items()}
        return dataclasses.replace(
            loop,
            steady_steps=self._steady,
            throughput=rates,
            overall_throughput=overall,
            work_spread=self._spreads,
        )


def _both_loaders(first: LoaderTotals | None, second: LoaderTotals | None) -> LoaderTotals | None:
    if first is None or second is None:
        return first or second
    names = ("batches", "time_ns", "cpu_ns", "core_wait_ns", "disk_bytes", "detailed")
    parts = Counter(dict(first.parts))
    parts.update(dict(second.parts))
    sums = {name: getattr(first, name) + getattr(second, name) for name in names}
    return dataclasses.replace(first, parts=list(parts.items()), **sums)


def _add_row(pooled: Row, row: Row) -> None:
    pooled.times.merge(row.times)
    pooled.paused |= row.paused
    for name in ("errors", "uncounted_ns", "overlap_ns", "device_ns", "starved_ns"):
        setattr(pooled, name, getattr(pooled, name) + getattr(row, name))
    if row.host_ns is not None:
        pooled.host_ns = (pooled.host_ns or 0) + row.host_ns


def _rank_row(rank: int, host: str | None, step: RankStep | None) -> model.RankRow:
    if step is None:
        return model.RankRow(rank, host, 0, None, {})
    sections = {join_path(path): part.mean / 1e9 for path, part in step.parts.items() if path}
    other_s = step.parts[()].mean / 1e9
    return model.RankRow(rank, host, step.steps, step.mean_ns / 1e9, sections, other_s)


def _ranks(ranks: tuple[int, ...]) -> str:
    more = f" and {len(ranks) - 16:,} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"
