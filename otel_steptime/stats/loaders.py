"""Inside the loader: where a batch's time goes, and how many workers the job needs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from otel_steptime.stats import model
from otel_steptime.stats.causes import find_cause
from otel_steptime.stats.loop_figures import depth_first, ratio
from otel_steptime.stats.rules import each_loop, saved_in_each_step
from otel_steptime.stats.slow_steps import spikes
from otel_steptime.stats.totals import LoaderTotals, LoopTotals, Path, Totals
from otel_steptime.stats.units import duration, percent

_DATA_SHARE = 0.15
_NEARLY = 1.05  # more workers than come this close to the best are not worth their memory
_BUSY = 0.7
_THE_SAMPLER = "Workers cannot help, since the wait is outside the dataset: look at the sampler."
_NOT_THE_WORKERS = (
    "More workers cannot help, since these have time to spare. Look for a slow sampler, uneven "
    "shards, or batches too large to pass between processes."
)


class _Plan(NamedTuple):
    workers: int
    step_ns: float  # with that many
    short_of_cores: bool


def _plan(loop: LoopTotals, loader: LoaderTotals, cores: float | None, wait_ns: float) -> _Plan:
    """A step is as long as the longest of: its own work, a worker's share, and the cores' share."""
    steps, step_ns = loop.step.count, loop.step.mean
    # What the dataset does not explain, such as the sampler, stays with the loop's own thread.
    rest_ns = 0 if loader.workers else max(0, wait_ns - loader.time_ns / steps)
    own_ns = max(step_ns - wait_ns + rest_ns, step_ns / 1000, 1)
    loading_ns = (loader.time_ns - loader.core_wait_ns) / steps
    cpu_ns = (loop.readings.get("cpu_ns", 0) + loader.cpu_ns * bool(loader.workers)) / steps
    best_ns = max(own_ns, cpu_ns / cores if cores else 0)
    workers = max(1, math.ceil(loading_ns / (best_ns * _NEARLY) - 1e-9))
    in_proportion_ns = step_ns * loader.workers / workers
    with_them_ns = max(best_ns, loading_ns / workers, in_proportion_ns)
    return _Plan(workers, with_them_ns, best_ns > own_ns * _NEARLY)


def _parts(loader: LoaderTotals) -> dict[Path, float]:
    """Nanoseconds a batch. Only some batches are timed in parts, so those give the shares."""
    times = dict(loader.parts)
    timed_ns = sum(spent for path, spent in times.items() if len(path) == 1)
    scale = loader.time_ns / loader.batches / timed_ns if timed_ns else 0
    return {path: times[path] * scale for path in depth_first(times) if path in times}


def summarize_loaders(totals: Totals) -> Iterator[model.Loader]:
    for loop in totals.loops:
        if (loader := loop.loader) and loader.batches and loop.step.count:
            parts, wait_ns = _parts(loader), loop.data.total / loop.step.count
            whole_ns = sum(spent for path, spent in parts.items() if len(path) == 1)
            busy = ratio(loader.time_ns, loader.workers * loop.step.total)
            yield model.Loader(
                loop.name,
                loader.workers,
                loader.time_ns / loader.batches / 1e9,
                busy and min(1.0, busy),
                _plan(loop, loader, totals.cores, wait_ns).workers,
                tuple(
                    model.LoaderPart(p, ns / 1e9, ratio(ns, whole_ns)) for p, ns in parts.items()
                ),
                loader.batch_size,
            )


def _slowest_part(parts: dict[Path, float]) -> Path | None:
    """The one with the most time of its own."""
    own = {p: ns - sum(parts[c] for c in parts if c[:-1] == p) for p, ns in parts.items()}
    return max(own, key=own.__getitem__, default=None)


@each_loop
def data_bound(loop: LoopTotals, totals: Totals) -> Iterator[model.Finding]:
    if not loop.step.total or loop.data.total < _DATA_SHARE * loop.step.total:
        return
    stalls_ns = sum(spike.grew_ns for spike in spikes(loop) if spike.in_data and spike.cause)
    if loop.data.max > loop.data.total / 2 or stalls_ns > loop.data.total / 2:
        return  # stalls, which are slow steps
    share, steps = loop.data.total / loop.step.total, loop.step.count
    wait_ns, speedup = loop.data.total / steps, 1 / (1 - share) if share < 1 else None
    without = f"Without the wait it would run {speedup:.2f}x as fast." if speedup else ""
    advice = f"{without} Try less work in the dataset, more DataLoader workers, or prepared data."
    saved_ns, needed, slowest = wait_ns, None, None
    if (loader := loop.loader) and loader.batches:
        plan, parts = _plan(loop, loader, totals.cores, wait_ns), _parts(loader)
        needed, slowest = plan.workers, _slowest_part(parts)
        advice = f"The loader needs {duration(loader.time_ns / loader.batches / 1e9)} a batch"
        advice += (
            f", {duration(parts[slowest] / 1e9)} of it in {slowest[-1]}. " if slowest else ". "
        )
        idle = loader.time_ns < _BUSY * loader.workers * loop.step.total
        if needed > loader.workers and loop.step.mean - plan.step_ns > wait_ns / 5 and not idle:
            saved_ns, gain = loop.step.mean - plan.step_ns, loop.step.mean / plan.step_ns
            workers = f"{needed} worker{'s' * (needed > 1)}, not {loader.workers}"
            advice += f"With {workers}, {loop.name} would be {gain:.1f} times as fast."
        elif plan.short_of_cores and not idle:
            cores = f"{totals.cores:g} core{'s' * (totals.cores != 1)}"
            advice += f"More workers cannot help on {cores}: make that part cheaper. {without}"
        else:
            advice += f"{_NOT_THE_WORKERS if loader.workers else _THE_SAMPLER} {without}"
        read = {"disk_bytes": (loader.disk_bytes + loop.readings.get("disk_bytes", 0)) / steps}
        if cause := find_cause(read, wait_ns, in_data=True):
            advice += f" For each step {cause.evidence}."
    yield model.Finding(
        "data_bound",
        f"{loop.name} waits for data {percent(share)} of the time. {advice.strip()}",
        loop=loop.name,
        section=next((loop.path + p.path for p in loop.parts if p.category == "data"), None),
        saves_share=saved_in_each_step(saved_ns, loop, totals),
        facts={
            "data_share": share,
            "speedup": speedup,
            "workers_needed": needed,
            "slowest_part": slowest and list(slowest),
        },
    )
