"""From totals to the summary model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from otel_steptime.summary import model
from otel_steptime.summary.distribution import Distribution
from otel_steptime.summary.findings import find
from otel_steptime.summary.totals import LoopTotals, Path, Row, Totals, Unit, main_loop

T = TypeVar("T")
_SLOWEST_SHOWN = 5


def summarize(totals: Totals) -> model.Summary:
    sections, self_times = _tree(totals.rows)
    total_s = sum(row.total_s for row in sections if len(row.path) == 1)
    identity, compiles = totals.identity, totals.compiles
    main = main_loop(totals.loops)
    return model.Summary(
        run=model.RunFacts(
            identity.service,
            identity.run_id,
            totals.wall_ns / 1e9,
            totals.timing,
            identity.rank,
            identity.world_size,
            total_s=total_s,
            outside_s=totals.outside_ns / 1e9,
            overlapping=any(row.overlap_ns for row in totals.rows if not row.path),
            main_loop=main.name if main else None,
            host_fallbacks=dict(totals.fallbacks),
            notes=tuple(totals.notes),
            finished=totals.finished,
        ),
        sections=sections,
        categories=_categories(self_times, total_s),
        loops={loop.name: summarize_loop(loop) for loop in totals.loops},
        export=totals.export,
        findings=find(totals, main),
        compiles=model.CompileFacts(compiles.graphs, compiles.operators, compiles.total_ns / 1e9)
        if compiles.graphs
        else None,
        choices=tuple(totals.choices),
    )


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


def depth_first(paths: Iterable[Path], top: Path = ()) -> list[Path]:
    """`paths` with each parent before its children, and siblings in the order given."""
    children: defaultdict[Path, dict[Path, None]] = defaultdict(dict)
    for path in paths:
        while len(path) > len(top) and path not in children[path[:-1]]:
            children[path[:-1]][path] = None
            path = path[:-1]
    ordered, stack = [], list(reversed(children[top]))
    while stack:
        ordered.append(stack.pop())
        stack.extend(reversed(children[ordered[-1]]))
    return ordered


def _tree(rows: list[Row]) -> tuple[tuple[model.SectionRow, ...], dict[tuple[str, str], float]]:
    """The tree's rows, and self time by category and name."""
    variants: defaultdict[Path, list[Row]] = defaultdict(list)  # a path may have two categories
    for row in rows:
        variants[row.path].append(row)
    paths = depth_first(variants)
    totals: dict[Path, int] = {}
    in_children: defaultdict[Path, int] = defaultdict(int)
    for path in reversed(paths):
        in_children[path] = max(0, in_children[path] - sum(r.overlap_ns for r in variants[path]))
        own = sum(row.times.total + row.uncounted_ns for row in variants[path])
        totals[path] = max(own, in_children[path])
        in_children[path[:-1]] += totals[path]

    sections = []
    self_times: defaultdict[tuple[str, str], float] = defaultdict(float)
    for path in paths:
        group = variants[path] or [Row(path, "other")]
        times = Distribution()
        for row in group:
            times.merge(row.times)
        self_ns = totals[path] - in_children[path]
        for row in group:
            if row.times.count:
                part = ratio(row.times.total, times.total) or 0
                self_times[row.category, path[-1]] += self_ns * part / 1e9
        host_times = [row.host_ns for row in group if row.host_ns is not None]
        figures = _times(times)
        sections.append(
            model.SectionRow(
                path,
                group[0].category,
                times.count,
                sum(row.errors for row in group),
                totals[path] / 1e9,
                self_ns / 1e9,
                ratio(totals[path], in_children[()]),
                *(figures.mean, figures.min, figures.max, figures.p50, figures.p95, figures.p99),
                overlapping=any(row.overlap_ns for row in group),
                host_s=sum(host_times) / 1e9 if host_times else None,
            )
        )
    return tuple(sections), self_times


def _categories(
    self_times: dict[tuple[str, str], float], total_s: float
) -> tuple[model.CategoryRow, ...]:
    by_category: defaultdict[str, float] = defaultdict(float)
    for (category, _), spent in self_times.items():
        by_category[category] += spent
    rows = [
        model.CategoryRow(
            category, name, spent, ratio(spent, by_category[category]), ratio(spent, total_s)
        )
        for (category, name), spent in self_times.items()
    ]
    return tuple(sorted(rows, key=lambda row: -row.total_s))


def _times(times: Distribution, among: int = 0) -> model.Times:
    if not times.count:
        return model.Times()
    count = max(times.count, among)
    low = times.min if count == times.count else 0
    percentiles = (times.quantile(q, among=among) for q in (0.5, 0.95, 0.99))
    return model.Times(*(ns / 1e9 for ns in (times.total / count, low, times.max, *percentiles)))


def _deviation_s(times: Distribution, among: int = 0) -> float | None:
    deviation = times.deviation(among=among)
    return None if deviation is None else deviation / 1e9


def _rates(unit: Unit, loop: LoopTotals) -> model.Rates:
    mean = ratio(unit.steady_work * 1e9, loop.step.total - unit.steady_unknown_ns)
    if mean is None:
        return model.Rates()
    some_did_none = unit.steady_steps < loop.step.count
    return model.Rates(mean, 0.0 if some_did_none else unit.min_rate, unit.max_rate or 0.0)


def work_spread(loop: LoopTotals) -> dict[str, float]:
    """For each unit whose amount varies between steady steps: its deviation over its mean."""
    spreads = {}
    for name, unit in loop.units.items():
        work, steps = unit.steady_work, loop.step.count
        variance = unit.steady_squares / work / work * steps - 1 if work else 0
        if 1e-9 < variance < math.inf:
            spreads[name] = math.sqrt(variance)
    return spreads


def throughput(loop: LoopTotals) -> tuple[dict[str, model.Rates], dict[str, float | None]]:
    """Steady and overall rates, the user's units first."""
    units = {name: unit for name, unit in loop.units.items() if name != "steps"}
    units["steps"] = loop.units.get("steps", Unit())
    wall_ns = loop.last_ns - loop.first_ns
    return (
        {name: _rates(unit, loop) for name, unit in units.items()},
        {
            name: ratio(unit.work * 1e9, wall_ns - unit.unknown_ns)
            if unit.work or (name in loop.units and not unit.unknown_ns)
            else None
            for name, unit in units.items()
        },
    )


def summarize_loop(loop: LoopTotals) -> model.Loop:
    steady = loop.step.count
    parts = {part.path: part for part in loop.parts}
    rates, overall = throughput(loop)
    return model.Loop(
        steps=loop.steps,
        warmup_steps=loop.warmup,
        data_share=ratio(loop.data.total, loop.step.total) if loop.data.count else None,
        step_s=_times(loop.step),
        data_s=_times(loop.data, steady),
        sections=tuple(
            model.StepPart(
                loop.path + path,
                part.times.total / steady / 1e9,
                part.times.quantile(0.5, among=steady) / 1e9,
                ratio(part.times.total, loop.step.total),
                part.category,
                _deviation_s(part.times, steady),
            )
            for path in depth_first(parts)
            if (part := parts.get(path))
        ),
        throughput=rates,
        work_spread=work_spread(loop),
        overall_throughput=overall,
        path=loop.path,
        steady_steps=steady,
        failed_steps=loop.failed,
        interrupted_steps=loop.interrupted,
        step_stdev_s=_deviation_s(loop.step),
        other_s=loop.other.mean / 1e9 if loop.other.count else None,
        history=tuple(
            model.HistoryPoint(
                stretch.first_step,
                stretch.steps,
                stretch.total_ns / stretch.steps / 1e9,
                stretch.max_ns / 1e9,
                stretch.max_step,
                {name: spent / stretch.steps / 1e9 for name, spent in stretch.parts.items()},
            )
            for stretch in loop.history
        ),
        slowest=tuple(
            model.SlowestStep(
                step.number,
                step.time_ns / 1e9,
                step.trace_id,
                tuple(
                    model.TimelineBlock(block.path, block.start_ns / 1e9, block.duration_ns / 1e9)
                    for block in step.timeline
                ),
            )
            for step in loop.slowest[:_SLOWEST_SHOWN]
        ),
    )
