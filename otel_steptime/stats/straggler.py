"""Names the rank that sets the pace.

In synchronous training every rank shows the same step time, because the fast ones wait inside
their next collective. The straggler is the rank that is slow before it.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from otel_steptime.stats.model import Finding
from otel_steptime.stats.totals import LoopTotals, Path, SlowStep
from otel_steptime.stats.units import duration, percent

_WAITS = re.compile(
    r"backward|reduce|gather|barrier|broadcast|collective|sync|comm\b", re.IGNORECASE
)
_MIN_STEPS = 3
_SHARE = 0.1
_FLOOR_NS = 2e6
_STANDARD_ERRORS = 4


class PartTime(NamedTuple):
    mean: float = 0
    error: float = 0  # of the mean
    low: float = 0  # the quartiles
    high: float = 0


@dataclass(frozen=True, slots=True)
class RankStep:
    """A rank's steady step, in nanoseconds."""

    steps: int
    mean_ns: float
    parts: dict[Path, PartTime]  # in first-seen order; () is the time outside them


def rank_step(loop: LoopTotals) -> RankStep:
    count = loop.step.count
    parts = {part.path: part.times for part in loop.parts} | {(): loop.other}
    return RankStep(
        count,
        loop.step.mean,
        {
            path: PartTime(
                times.total / count,
                (times.deviation(among=count) or 0) / math.sqrt(count),
                times.quantile(0.25, among=count),
                times.quantile(0.75, among=count),
            )
            for path, times in parts.items()
        },
    )


def _may_wait(path: Path) -> bool:
    return any(_WAITS.search(name) for name in path)


def waiting_ns(step: SlowStep) -> int:
    return sum(spent for path, spent in step.parts if _may_wait(path) and not _may_wait(path[:-1]))


def find_straggler(
    loop: LoopTotals, steps: dict[int, RankStep], hosts: dict[int, str | None]
) -> tuple[Finding, ...]:
    steps = {rank: step for rank, step in steps.items() if step.steps >= _MIN_STEPS}
    if len(steps) < 2:
        return ()
    step_ns = median(step.mean_ns for step in steps.values())
    late: list[tuple[Path, int, float, float]] = []
    for path in (*(part.path for part in loop.parts), ()):
        times = {rank: step.parts.get(path, PartTime()) for rank, step in steps.items()}
        rank = max(times, key=lambda each: times[each].mean)
        slowest = times.pop(rank)
        usual = PartTime(*map(median, zip(*times.values(), strict=True)))
        excess, least = slowest.mean - usual.mean, max(_SHARE * step_ns, _FLOOR_NS)
        # One long pause makes a mean uncertain, but leaves the quartiles alone.
        certain = excess > _STANDARD_ERRORS * math.hypot(slowest.error, usual.error)
        if excess > least and (certain or slowest.low - usual.high > least):
            late.append((path, rank, excess, usual.mean))
    # One rank that is long in a collective while the others are long nowhere is slow itself.
    causes = [each for each in late if not _may_wait(each[0])]
    if not causes and len({rank for _, rank, _, _ in late}) == 1:
        causes = [each for each in late if steps[each[1]].mean_ns > step_ns + each[2] / 3]
    if not causes:
        return ()
    # The earliest in the step: what follows it may only be the others' wait.
    top, rank, cost_ns, _ = causes[0]
    # But a forward pass can wait too, for DDP's buffers or FSDP's weights. Had it been slow
    # itself, another rank would have waited for it in a collective.
    if "forward" in top and not any(_may_wait(each[0]) and each[1] != rank for each in late):
        rivals = (each for each in causes if each[1] != rank and each[2] > cost_ns / 2)
        top, rank, cost_ns, _ = next(rivals, causes[0])
    within = [
        each
        for each in causes
        if each[1] == rank and (each[0] == top or (top and each[0][: len(top)] == top))
        if each[2] > cost_ns / 2
    ]
    path, rank, cost_ns, usual_ns = max(within, key=lambda each: len(each[0]))
    place = f"in {'/'.join(path)}" if path else "outside its sections"
    finding = Finding(
        "straggler",
        f"Rank {rank} on {hosts[rank]} sets the pace: {place} it takes "
        f"{duration((usual_ns + cost_ns) / 1e9)} against the others' {duration(usual_ns / 1e9)}, "
        f"which costs {duration(cost_ns / 1e9)} a step ({percent(cost_ns / step_ns)}). Look at "
        "that rank's share of the data, its device and what else runs on its host.",
        loop=loop.name,
        rank=rank,
        section=loop.path + path,
        facts={"host": hosts[rank], "cost_s": cost_ns / 1e9},
    )
    return (finding,)
