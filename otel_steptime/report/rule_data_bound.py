"""The rule for a loop that waits for its data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from otel_steptime._util.units import duration, percent, plural, size
from otel_steptime.aggregate.totals import (
    Finding,
    LineScope,
    LineTime,
    LoaderTotals,
    LoopTotals,
    Path,
    Totals,
    main_loop,
)
from otel_steptime.record.readings import EPOCH_START
from otel_steptime.report.line_text import IN_A_STEP, facts_of, lines_of, name_of
from otel_steptime.report.loader_figures import (
    WORKER_START_NS,
    WorkerPlan,
    batch_parts,
    passing_cost_ns,
    plan_workers,
)
from otel_steptime.report.loader_work import slowest_work
from otel_steptime.report.rule_slow_steps import spikes
from otel_steptime.report.rules import TIP, each_loop, saved_in_each_step
from otel_steptime.report.step_causes import find_cause, keep_the_workers
from otel_steptime.report.user_terms import quoted

_DATA_SHARE, _WORTH_A_TIP = 0.15, 0.05
_LEAST_EPOCHS = 3
_BUSY = 0.7  # workers that make batches for less of the time than this have time to spare
_MANY_ITEMS, _TINY_ITEM_NS = 64, 50_000  # such an item is little more than the calls for it
_LARGE_LINE = 0.3  # of a batch's time
_THE_SAMPLER = "Workers cannot help, since the wait is outside the dataset: look at the sampler."
_NOT_THE_WORKERS = "More workers cannot help, since these have time to spare."
_SHARD_IT = (
    " First shard the stream with `get_worker_info()`, or each worker repeats all of its data."
)
_SEED_IT = (
    " First seed the dataset's own random generator in `worker_init_fn`, or every worker and "
    "every epoch draws the same numbers."
)


class _Fix(NamedTuple):
    advice: str
    saved_ns: float  # per step
    experiment: str | None = None


@each_loop
def data_bound(loop: LoopTotals, totals: Totals) -> Iterator[Finding]:
    if not loop.step.total or loop.data.total < _DATA_SHARE * loop.step.total:
        return
    stalls_ns = sum(spike.grew_ns for spike in spikes(loop) if spike.in_data and spike.cause)
    if loop.data.max > loop.data.total / 2 or stalls_ns > loop.data.total / 2:
        return  # these are stalls, which the rule for slow steps reports
    share, wait_ns = loop.data.total / loop.step.total, loop.data.total / loop.step.count
    speedup = 1 / (1 - share) if share < 1 else None
    line, line_share = _slowest_line(loop, totals)
    evidence, needed, slowest = [], None, None
    fix = _Fix("Prepare the next batch while this one trains, or make that cheaper.", wait_ns)
    if (loader := loop.loader) and loader.batches:
        plan, parts = plan_workers(loop, loader, totals, wait_ns), batch_parts(loader)
        needed, slowest = plan.workers, _slowest_part(parts)
        where = f", {duration(parts[slowest] / 1e9)} of it in {slowest[-1]}" if slowest else ""
        batch_s = loader.time_ns / loader.batches / 1e9
        evidence.append(f"The loader needs {duration(batch_s)} per batch{where}.")
        work = slowest_work(
            loop.name, totals, (loader.time_ns - loader.core_wait_ns) / loader.batches
        )
        if work and not (slowest and f".{slowest[-1]}." in work.evidence):  # or it is named already
            evidence.append(work.evidence)
        if line and line_share:
            evidence.append(f"{line_share:.0%} of the loading is {name_of(line)}.")
        disk_bytes = (loader.disk_bytes + loop.readings.get("disk_bytes", 0)) / loop.step.count
        if cause := find_cause({"disk_bytes": disk_bytes}, wait_ns, in_data=True):
            evidence.append(f"For each step {cause.evidence}.")
        cheaper = work.advice if work else ""
        fix = _choose_fix(loop, loader, totals, plan, cheaper, line_share)
    if speedup and fix.saved_ns == wait_ns and not fix.experiment:
        evidence.append(f"With no wait, it would run {speedup:.2f} times as fast.")
    yield Finding.of(
        "data_bound",
        f"{loop.name} waits for data {percent(share)} of the time.",
        " ".join(evidence),
        fix.advice,
        loop=loop.name,
        section=next((loop.path + p.path for p in loop.parts if p.category == "data"), None),
        saves_share=saved_in_each_step(fix.saved_ns, loop, totals),
        experiment=fix.experiment,
        facts={
            "data_share": share,
            "speedup": speedup,
            "workers_needed": needed,
            "slowest_part": slowest and list(slowest),
            **facts_of(line),
        },
    )


def restarting_workers(totals: Totals) -> Iterator[Finding]:
    """Workers that start in each short epoch cost more than the wait for their first batch.

    After a fork the job's own memory is copied page by page, and ending a worker takes time too.
    No section shows that, so this rule goes by the number of starts, and states no gain.
    """
    main = main_loop(totals.loops)
    if main is None or "cpu_ns" not in main.readings:  # a fake clock does not see a fork
        return
    starts = sum(
        loop.loader.workers * loop.readings.get(EPOCH_START, 0)
        for loop in totals.loops
        if loop.loader and not loop.loader.persistent
    )
    epochs, elapsed_ns = main.readings.get(EPOCH_START, 0), main.last_ns - main.first_ns
    if epochs >= _LEAST_EPOCHS and starts * WORKER_START_NS > _WORTH_A_TIP * elapsed_ns:
        yield Finding.of(
            "mistake" if starts * WORKER_START_NS > 2 * _DATA_SHARE * elapsed_ns else TIP,
            "The loaders' workers are started anew for each short epoch.",
            f"{starts:,} workers were started in {duration(elapsed_ns / 1e9)}.",
            keep_the_workers(totals),
            loop=main.name,
            experiment="persistent_workers",
            facts={"cause": "worker_restarts"},
        )


def _choose_fix(
    loop: LoopTotals,
    loader: LoaderTotals,
    totals: Totals,
    plan: WorkerPlan,
    cheaper: str,
    line_share: float,
) -> _Fix:
    """`cheaper` says how to make the dataset's slowest work cheaper, if we know."""
    wait_ns = loop.data.total / loop.step.count
    if loader.time_ns < _BUSY * loader.workers * loop.step.total:
        return _why_not_workers(loop, loader, totals, wait_ns)
    if not (cheaper or line_share) and (slicing := _advice_to_slice(loop, loader)):
        return _Fix(slicing, min(wait_ns, loader.time_ns / loop.step.count))
    gained_ns = loop.step.mean - plan.step_ns
    if plan.workers > loader.workers and gained_ns > wait_ns / 5:
        advice = (
            f"With {plural(plan.workers, 'worker')}, not {loader.workers}, {loop.name} would be "
            f"{loop.step.mean / plan.step_ns:.1f} times as fast: "
            f"{quoted('workers', totals, plan.workers)}."
        )
        if loader.is_stream and plan.workers > 1:
            advice += _SHARD_IT
        if loader.has_own_generator:
            advice += _SEED_IT
        return _Fix(f"{cheaper} {advice}", gained_ns, "workers")
    if line_share and not cheaper:
        cheaper = "Make that line cheaper, or do its work once before training."
    if plan.short_of_cores:
        cores = f"{totals.cores:g} core{'' if totals.cores == 1 else 's'}"
        cheaper = cheaper or "Make that part cheaper."
        return _Fix(f"{cheaper} More workers cannot help on {cores}.", wait_ns)
    if cheaper:
        return _Fix(cheaper, wait_ns * (line_share or 1))
    return _why_not_workers(loop, loader, totals, wait_ns)


def _slowest_line(loop: LoopTotals, totals: Totals) -> tuple[LineTime | None, float]:
    """Return a dataset's line with its share of the loading, or else the line that fetches."""
    in_scope = lines_of(loop, totals, LineScope.IN_WORKERS, *IN_A_STEP)
    lines = [line for line in in_scope if line.role == "data"]
    whole_ns = loop.loader.time_ns / loop.step.count if loop.loader else 0
    own = next((line for line in lines if not line.is_call), None)
    if own and whole_ns and own.ns >= _LARGE_LINE * whole_ns:
        return own, min(1, own.ns / whole_ns)
    return next((line for line in lines if line.is_call), None), 0


def _slowest_part(parts: dict[Path, float]) -> Path | None:
    """Return the part of a batch with the most time outside its own parts."""
    own = {p: ns - sum(parts[c] for c in parts if c[:-1] == p) for p, ns in parts.items()}
    return max(own, key=own.__getitem__, default=None)


def _advice_to_slice(loop: LoopTotals, loader: LoaderTotals) -> str | None:
    """Advise slicing whole batches, if the dataset has many items that are very small."""
    items = loader.batch_size or 1
    item_ns = loader.time_ns / loader.batches / items
    if items < _MANY_ITEMS or item_ns > _TINY_ITEM_NS or loader.time_ns < loop.data.total / 2:
        return None
    return (
        f"It fetches and stacks {items:,} items one by one, at {duration(item_ns / 1e9)} each: "
        "slice a whole batch out of the data at once."
    )


def _why_not_workers(
    loop: LoopTotals, loader: LoaderTotals, totals: Totals, wait_ns: float
) -> _Fix:
    """Give the one cause of the wait that we have evidence for, if there is one."""
    passing = f"passing its {plural(loader.tensors, 'tensor')} of {size(loader.batch_bytes)} in all"
    if loader.workers and not loader.persistent and _epoch_starts_explain(loop, wait_ns):
        advice = f"Its workers are started anew for each short epoch. {keep_the_workers(totals)}"
        return _Fix(advice, wait_ns, "persistent_workers")
    if loop.readings.get("core_wait_ns", 0) > wait_ns * loop.step.count / 2:
        advice = "Workers cannot help while the loop itself waits for a free core."
    elif not loader.workers and loader.time_ns / loop.step.count > wait_ns / 2:
        advice = f"Workers would gain little: {passing} costs as much."
    elif not loader.workers:
        advice = _THE_SAMPLER
    elif passing_cost_ns(loop, loader) > wait_ns / 2:
        advice = f"{_NOT_THE_WORKERS} The wait fits {passing} between processes."
        advice += " Send fewer or smaller tensors, or use no workers."
    else:
        advice = _NOT_THE_WORKERS
    return _Fix(advice, wait_ns)


def _epoch_starts_explain(loop: LoopTotals, wait_ns: float) -> bool:
    """Whether epochs are short, and the usual step starts one or waits far below the mean."""
    starts = loop.readings.get(EPOCH_START, 0) / loop.step.count
    return starts > 0.4 or (starts > 0.02 and loop.data.quantile(0.5) < wait_ns / 2)
