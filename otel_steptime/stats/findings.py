"""What the totals say is wrong with a job, largest first. A healthy job gets nothing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from otel_steptime.stats.goodput import overhead
from otel_steptime.stats.loaders import data_bound
from otel_steptime.stats.model import Finding
from otel_steptime.stats.rules import Rule, each_loop, saved_in_each_step, share_of_run
from otel_steptime.stats.slow_steps import slow_steps, slowdown
from otel_steptime.stats.stuck import stuck
from otel_steptime.stats.totals import LoopTotals, Totals
from otel_steptime.stats.units import duration, percent, source_line

_STARVED_SHARE = 0.8
_SHORT_WORK_NS = 2e6


def find(totals: Totals) -> tuple[Finding, ...]:
    return largest_first(finding for rule in RULES for finding in rule(totals))


def largest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """A hang comes before all else."""
    return tuple(sorted(findings, key=lambda f: (f.kind != "stuck", -(f.saves_share or 0))))


@each_loop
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
        # The most that it can be: we do not see how long the kernels themselves take.
        saves_share=saved_in_each_step(share * device_ns / loop.step.count, loop, totals),
        facts={
            "starved_share": share,
            "syncs": None if totals.syncs is None else list(map(asdict, totals.syncs)),
        },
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
        saves_share=share_of_run(compiles.late_ns, totals),
        facts={
            "graphs": compiles.late,
            "compile_s": compiles.late_ns / 1e9,
            **{key: getattr(compiles, key) for key in ("reason", "file", "line")},
        },
    )


def _stuck(totals: Totals) -> Iterator[Finding]:
    if totals.stall and totals.identity.world_size == 1:  # the merge compares several ranks
        yield from stuck({0: totals.stall}, 1)


RULES: list[Rule] = [_stuck, data_bound, _launch_bound, slowdown, slow_steps, _recompiles, overhead]
