"""What the totals say is wrong with a job. A healthy job gets nothing."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from statistics import median

from otel_steptime.stats.model import Finding
from otel_steptime.stats.totals import LoopTotals, Path, SlowStep, Totals, main_loop
from otel_steptime.stats.units import duration, percent, source_line

Rule = Callable[[Totals], Iterator[Finding]]

_MIN_STEPS = 5
_DATA_SHARE = 0.15
_SLOW_FACTOR = 2.0
_SLOW_FLOOR_NS = 25e6  # a busy machine takes a core away for about this long
_SLOW_SHOWN = 3
_DRIFT = 1.2
_DRIFT_FLOOR_NS = 1e6
_DRIFT_MIN_POINTS = 40
_STARVED_SHARE = 0.8
_SHORT_WORK_NS = 2e6
_ROUTINE = re.compile(r"checkpoint|ckpt|save|eval|valid|\bval\b|compile", re.IGNORECASE)


def find(totals: Totals) -> tuple[Finding, ...]:
    return tuple(finding for rule in RULES for finding in rule(totals))


def _each_loop(rule: Callable[[LoopTotals, Totals], Iterator[Finding]]) -> Rule:
    def for_loops_that_matter(totals: Totals) -> Iterator[Finding]:
        main = main_loop(totals.loops)
        for loop in totals.loops:
            # A loop that takes a sliver of the run is not where the time goes.
            if main and loop.step.count >= _MIN_STEPS and loop.total_ns >= main.total_ns / 10:
                yield from rule(loop, totals)

    return for_loops_that_matter


@_each_loop
def _data_bound(loop: LoopTotals, totals: Totals) -> Iterator[Finding]:
    if not loop.step.total or loop.data.total < _DATA_SHARE * loop.step.total:
        return
    if loop.data.max > loop.data.total / 2:
        return  # one stall, which is a slow step
    share = loop.data.total / loop.step.total
    speedup = 1 / (1 - share) if share < 1 else None
    gain = f" Without the wait it would run {speedup:.2f}x as fast." if speedup else ""
    yield Finding(
        "data_bound",
        f"{loop.name} waits for data {percent(share)} of the time, "
        f"{duration(loop.data.total / loop.step.count / 1e9)} a step.{gain} Try less work in the "
        "dataset's __getitem__, more DataLoader workers, or preparing the data beforehand.",
        loop=loop.name,
        section=next((loop.path + p.path for p in loop.parts if p.category == "data"), None),
        facts={"data_share": share, "speedup": speedup},
    )


@_each_loop
def _launch_bound(loop: LoopTotals, totals: Totals) -> Iterator[Finding]:
    paths = {part.path for part in loop.parts if part.category == "compute"}
    parts = [part for part in loop.parts if part.path in paths and part.path[:-1] not in paths]
    device_ns = sum(part.device_ns for part in parts)
    if device_ns < 0.3 * loop.step.total or not device_ns:
        return
    share = sum(part.starved_ns for part in parts) / device_ns
    # A busy GPU's queue is empty too just after an `.item()`, so one section alone proves nothing.
    # Where the waits were counted, there must be too many to have long work between them.
    waits = sum(sync.per_step for sync in totals.syncs or ())
    starved = sum(part.starved_ns > part.device_ns / 2 for part in parts)
    explained = waits >= starved and loop.step.mean / max(waits, 1) > _SHORT_WORK_NS
    if share < _STARVED_SHARE or explained or (starved < 2 and not waits):
        return
    worst = max(parts, key=lambda part: part.starved_ns)
    lines = ", ".join(source_line(sync.file, sync.line) for sync in (totals.syncs or ())[:3])
    advice = " find_syncs=True shows the lines at which the host waits." * (totals.syncs is None)
    yield Finding(
        "launch_bound",
        f"In {loop.name} the GPU waits for the host: for {percent(share)} of the compute time "
        f"it finished as soon as the host had queued the work, most of all in {worst.path[-1]}. "
        "Try larger batches, torch.compile or CUDA graphs."
        + (f" First take out the waits for the GPU at {lines}." if lines else advice),
        loop=loop.name,
        section=loop.path + worst.path,
        facts={
            "starved_share": share,
            "syncs": None if totals.syncs is None else list(map(asdict, totals.syncs)),
        },
    )


@_each_loop
def _slowdown(loop: LoopTotals, totals: Totals) -> Iterator[Finding]:
    history = loop.history
    if len(history) < _DRIFT_MIN_POINTS:
        return
    size = len(history) // 4
    quarters = [
        history[:size],
        history[size : 2 * size],
        history[-2 * size : -size],
        history[-size:],
    ]
    means = [sorted(s.total_ns / s.steps for s in quarter) for quarter in quarters]
    levels = [median(values) for values in means]
    first, last = levels[0], levels[-1]
    if (
        last < max(first * _DRIFT, first + _DRIFT_FLOOR_NS)
        or any(after < before * 0.97 for before, after in itertools.pairwise(levels))
        or means[-1][size // 8] <= means[0][-1 - size // 8]  # within the noise
    ):
        return
    growth = {
        name: median(s.parts.get(name, 0) / s.steps for s in quarters[-1])
        - median(s.parts.get(name, 0) / s.steps for s in quarters[0])
        for name in history[-1].parts
    }
    name = max(growth, key=growth.__getitem__, default=None)
    if name is not None and growth[name] < last - first - sum(growth.values()):
        name = None
    yield Finding(
        "slowdown",
        f"{loop.name} slows down as it runs: a step took {duration(first / 1e9)} in the first "
        f"quarter and {duration(last / 1e9)} in the last, mostly "
        f"{f'in {name}' if name else 'outside its sections'}. Look for a list or a graph that "
        "grows, such as losses kept without .detach(), or for a throttled device.",
        loop=loop.name,
        section=loop.path + ((name,) if name else ()),
        facts={"first_s": first / 1e9, "last_s": last / 1e9},
    )


@dataclass(frozen=True)
class _Spike:
    step: SlowStep
    excess_ns: float
    section: Path
    grew_ns: float

    @property
    def is_gc(self) -> bool:
        return self.step.gc_ns >= self.excess_ns / 2


@_each_loop
def _slow_steps(loop: LoopTotals, totals: Totals) -> Iterator[Finding]:
    usual = loop.step.quantile(0.5)
    # Six standard deviations, were the times log-normal with these quartiles.
    spread = loop.step.quantile(0.75) / max(1.0, loop.step.quantile(0.25))
    factor = max(_SLOW_FACTOR, min(spread, 100) ** 4.5)
    limit = max(usual * (factor - 1), _SLOW_FLOOR_NS)
    by_section: defaultdict[Path, list[_Spike]] = defaultdict(list)
    for step in loop.slowest:
        if (
            step.time_ns - usual > limit
            and (spike := _explain(step, loop, usual)).excess_ns > limit
        ):
            by_section[spike.section].append(spike)
    compute = {part.path for part in loop.parts if part.category == "compute"}
    spikes = [
        spike
        for path, group in by_section.items()
        for spike in (group if path in compute else _irregular(group))
    ]
    for spike in sorted(spikes, key=lambda spike: -spike.excess_ns)[:_SLOW_SHOWN]:
        yield _slow_step(spike, loop, usual)


def _explain(step: SlowStep, loop: LoopTotals, usual: float) -> _Spike:
    """How much of a step's time is unusual, and the innermost section that has most of that."""
    known = {part.path: part.times for part in loop.parts}
    expected = usual
    growth: dict[Path, float] = {}
    routine: set[Path] = set()
    for path, spent in sorted(step.parts, key=lambda part: len(part[0])):
        times = known[path]
        occasional = times.count <= loop.step.count / 2
        normal = times.quantile(0.5)
        if _ROUTINE.search(path[-1]) and (not occasional or times.count < 3):
            normal, occasional = spent, True
        elif occasional and times.count == 1:
            normal = 0.0
        growth[path] = spent - normal
        if occasional and routine.isdisjoint(path[:depth] for depth in range(1, len(path))):
            routine.add(path)
            expected += normal
            for depth in range(1, len(path)):
                growth[path[:depth]] = growth.get(path[:depth], 0) - normal
    excess = step.time_ns - expected
    grown = [path for path, grew in growth.items() if grew >= excess / 2]
    section = max(grown, key=lambda path: (len(path), growth[path]), default=())
    return _Spike(step, excess, section, growth.get(section, excess))


def _irregular(group: list[_Spike]) -> list[_Spike]:
    """Those spikes that do not come on a schedule, as an unnamed checkpoint's do."""
    numbers = sorted(spike.step.number for spike in group)
    gaps = [after - before for before, after in itertools.pairwise(numbers)]
    period = math.gcd(*gaps)
    if period < 2 or len(gaps) < 2 or (len(gaps) < 6 and len(set(gaps)) > 1):
        return group
    typical = median(spike.excess_ns for spike in group)
    return [spike for spike in group if spike.is_gc or spike.excess_ns > 3 * typical]


def _slow_step(spike: _Spike, loop: LoopTotals, usual: float) -> Finding:
    step = spike.step
    place = "/".join(spike.section)
    if spike.is_gc:
        cause = f"Python's garbage collector ran for {duration(step.gc_ns / 1e9)}"
        cause += f" in {place}" if place else ""
        advice = "Try gc.freeze() once the model and the data are built."
    elif retries := step.readings.get("allocator_retries"):
        cause = f"the GPU's allocator ran short, and freed its cache {retries:,} times"
        advice = "Use less memory, or PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    elif place:
        cause = f"{place} grew by {duration(spike.grew_ns / 1e9)}"
        advice = "Look at what that step's batch or machine did differently."
    else:
        cause = "no one section accounts for it"
        advice = "Put the rest of the step in sections to find it."
    cause += "" if step.rank is None else f" on rank {step.rank}"
    times = f"{step.time_ns / usual:.1f}x " if usual else "against "
    return Finding(
        "slow_step",
        f"Step {step.number} of {loop.name} took {duration(step.time_ns / 1e9)}, {times}the usual "
        f"{duration(usual / 1e9)}: {cause}. {advice}"
        + (f" Trace {step.trace_id}." if step.trace_id else ""),
        loop=loop.name,
        step=step.number,
        rank=step.rank,
        section=loop.path + spike.section,
        facts={"step_s": step.time_ns / 1e9, "gc_s": step.gc_ns / 1e9, "trace_id": step.trace_id},
    )


def _recompiles(totals: Totals) -> Iterator[Finding]:
    compiles = totals.compiles
    if not compiles.late_steps:
        return
    loop, first = compiles.late_steps[0]
    numbers = list(dict.fromkeys(number for name, number in compiles.late_steps if name == loop))
    shown = ", ".join(map(str, numbers[:5])) + (" and later" if len(numbers) > 5 else "")
    why = "TORCH_LOGS=recompiles says why."
    if compiles.reason and compiles.file and compiles.line:
        reason = re.sub(r"^\d+/\d+: | +#.*", "", compiles.reason).rstrip(". ")
        why = f"For {source_line(compiles.file, compiles.line)}, PyTorch says: {reason}."
    yield Finding(
        "recompiles",
        f"torch.compile compiled {compiles.late} graph{'s' * (compiles.late > 1)} after the "
        f"warm-up, for {duration(compiles.late_ns / 1e9)}, in step{'s' * (len(numbers) > 1)} "
        f"{shown} of {loop}. {why} Try fixed shapes or dynamic=True.",
        loop=loop,
        step=first,
        facts={
            "graphs": compiles.late,
            "compile_s": compiles.late_ns / 1e9,
            **{key: getattr(compiles, key) for key in ("reason", "file", "line")},
        },
    )


RULES: list[Rule] = [_data_bound, _launch_bound, _slowdown, _slow_steps, _recompiles]
