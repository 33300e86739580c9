"""The report as titles, tables and sentences of plain text, for every format to lay out."""

from __future__ import annotations

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar
from urllib.parse import quote, urlencode, urlsplit

from otel_steptime.stats.model import (
    Finding,
    Job,
    Loader,
    Loop,
    SectionRow,
    StepPart,
    Summary,
    Times,
)
from otel_steptime.stats.totals import Path
from otel_steptime.stats.units import duration, percent, rate, size, source_line

Item = TypeVar("Item", SectionRow, StepPart)
_ROOM = {True: (24, 200), False: (8, 16)}  # in the full report or not: rows a level, and in all
_MAX_FINDINGS = 3
_MAX_CATEGORY_ROWS = 20
_MAX_LOOPS = 8
_OVERLAP = " *"
_TIMING = {
    "events": "CUDA events",
    "sync": "CUDA sync",
    "device": "device time",
    "host": "host clock",
}


@dataclass(frozen=True)
class Line:
    cells: Sequence[str]
    share: float | None = None
    category: str | None = None
    branches: tuple[bool, ...] = ()  # for each level of a tree: whether more siblings follow
    minor: bool = False


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    lines: Sequence[Line]
    labels: int = 1  # how many of the first columns hold words


@dataclass(frozen=True)
class Panel:
    title: str = ""
    subtitle: str = ""
    tables: Sequence[Table] = ()
    notes: Sequence[str] = field(default=())


def nothing_recorded(summary: Summary) -> str:
    advice = " ".join(summary.run.notes) or "Use st.steps() or st.section()."
    return f"steptime: nothing was recorded. {printable(advice)}"


def headline(summary: Summary) -> tuple[str, str]:
    run = summary.run
    facts = [f"{duration(run.wall_s)} wall", _TIMING.get(run.timing, run.timing)]
    if run.device and run.timing != "host":
        facts[1] += f" on {run.device}"
    if summary.ranks:
        facts.append(f"{run.world_size:,} ranks")
    elif run.world_size > 1:
        facts.append(f"rank {run.rank} of {run.world_size}")
    if not run.finished:
        age_s = run.snapshot_age_s
        facts[0] += (
            " so far" if age_s is None else f" in a snapshot from {duration(round(age_s))} ago"
        )
    if (run.startup_s or 0) >= 0.05 and summary.job:
        before_s = summary.job.timeline[-1].wall_s - run.wall_s if summary.job.timeline else 0
        facts[0] = facts[0].replace(duration(run.wall_s), duration(run.wall_s + max(0, before_s)))
        facts.insert(1, f"{duration(run.startup_s)} start-up")
    if run.id:
        facts.append(f"run {run.id}")
    return run.service or "run", ", ".join(facts)


def answer(summary: Summary) -> list[str]:
    """The report's first lines: how fast the main loop is, and the one thing to do."""
    name, lines = summary.run.main_loop, []
    if name is not None:
        lines.append(f"{name}: {_pace(summary.loops[name])}.")
    first = next((each for each in summary.findings if matters(each)), None)
    return [*lines, finding_text(first) if first else "Nothing stands out."]


def finding_text(finding: Finding) -> str:
    at_most = "up to " * (finding.kind == "launch_bound")
    gain = f" A fix would save {at_most}{percent(finding.saves_share)} of the run."
    return finding.message + gain * bool(finding.saves_share)


def other_findings(summary: Summary, *, full: bool) -> list[tuple[str, str]]:
    """Each as its kind and its text. Unless `full`, the small ones are one line."""
    large = [each for each in summary.findings if matters(each)]
    small = [each for each in summary.findings if not matters(each)]
    shown = large[1:] + small if full else large[1:_MAX_FINDINGS]
    lines = [(each.kind, finding_text(each)) for each in shown]
    if more := 0 if full else len(large[_MAX_FINDINGS:]):
        lines.append(("more", f"{more:,} more are in the full report."))
    if small and not full:
        kinds = ", ".join(dict.fromkeys(each.facts.get("cause") or each.kind for each in small))
        lines.append(("minor", f"{_plural(len(small), 'finding')} under 1% of the run: {kinds}."))
    return lines


def matters(finding: Finding) -> bool:
    return finding.saves_share is None or finding.saves_share >= 0.01


def _pace(loop: Loop) -> str:
    steady = {unit: rates.mean for unit, rates in loop.throughput.items()}
    rates = steady if loop.steady_steps else loop.throughput_with_warmup
    if not rates.get("steps"):
        return "no step was completed" if not loop.steady_steps else "its steps took no time"
    words = [f"{duration(loop.step_s.mean or 1 / (rates['steps'] or 1))} a step"]
    units = [unit for unit in rates if unit not in ("steps", "flops") and rates[unit] is not None]
    words += [f"{rate(rates[unit])} {unit}/s" for unit in units[:3] or ["steps"]]
    words += [f"{percent(loop.mfu)} MFU"] * (loop.mfu is not None)
    if loop.data_share is not None:
        words.append(f"{percent(loop.data_share)} waiting for data")
    if loop.communication_share is not None:
        words.append(f"{percent(loop.communication_share)} communication")
    return ", ".join(words) + " (warm-up included)" * (not loop.steady_steps)


def panels(summary: Summary, *, full: bool = True) -> list[Panel]:
    main, result = summary.run.main_loop, [_sections(summary, full)]
    names = sorted(summary.loops, key=lambda name: name != main)
    shown = names[: _MAX_LOOPS if full else 4]
    result += [_loop(name, summary, full) for name in shown if full or name == main]
    minor = [name for name in shown if not full and name != main]
    lines = [
        f"Loop {n}  {_plural(summary.loops[n].steps, 'step')}: {_pace(summary.loops[n])}."
        for n in minor
    ]
    if len(names) > len(shown):
        lines.append(f"{len(names) - len(shown):,} more loops are in the JSON.")
    if stack := next((each.facts.get("stack") for each in summary.findings), None):
        short = re.sub(r'(?m)^  File "(?:.*/)?(.*?/[^/]*)", line (\d+)', r"\1:\2", str(stack))
        frames = short.splitlines()[0 if full else -6 :]
        result.insert(0, Panel("Stuck at", "innermost last", notes=frames))
    if full:
        result += map(_loader, summary.loaders)
    if summary.ranks:
        result.append(_ranks(summary, full))
    if summary.job and (full or summary.job.attempts > 1):
        result.append(_job(summary.job, full))
    if full:
        result += [_categories(summary), *[_about(summary)] * bool(summary.run.command)]
    elif ratios := _category_ratios(summary):
        lines.append(f"Categories: {ratios}.")
    if notes := [*lines, *_notes(summary)]:
        result.append(Panel(notes=notes))
    return result


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _walk(
    items: Sequence[Item],
    top: Path,
    time_of: Callable[[Item], float],
    line: Callable[[Item], Line],
    rest: Callable[[str, float], Line],
    other: Callable[[Item | None], float | None],
    full: bool = True,
) -> list[Line]:
    """A tree's lines. A level too wide for a screen shows its largest, and sums the others."""
    children: defaultdict[Path, list[Item]] = defaultdict(list)
    for item in items:
        children[item.path[:-1]].append(item)
    lines: list[Line] = []

    def level(parent: Item | None, branches: tuple[bool, ...]) -> None:
        siblings = children[parent.path if parent else top]
        room = _ROOM[full][0] if len(lines) < _ROOM[full][1] else 0
        room += len(siblings) == room + 1  # "1 more" would take its line
        largest = {item.path for item in sorted(siblings, key=time_of, reverse=True)[:room]}
        entries: list[tuple[Line, Item | None]] = [
            (line(item), item) for item in siblings if item.path in largest
        ]
        if hidden := [time_of(item) for item in siblings if item.path not in largest]:
            entries.append((rest(f"({len(hidden):,} more)", sum(hidden)), None))
        if siblings and (own := other(parent)) is not None:
            entries.append((rest("Other", own), None))
        for index, (entry, item) in enumerate(entries):
            below = (*branches, index < len(entries) - 1) if parent else ()
            lines.append(Line(entry.cells, entry.share, entry.category, below, entry.minor))
            if item is not None:
                level(item, below)

    level(None, ())
    return lines


def _sections(summary: Summary, full: bool) -> Panel:
    run = summary.run
    # A loss module's call must not halve the median of `forward`.
    calls = {row.path: row.count for row in summary.sections}
    in_a_step = {
        part.path: part
        for loop in summary.loops.values()
        for part in loop.sections
        if part.p50_s and calls.get(part.path, 0) > calls.get(loop.path, 0) + 1
    }
    steps = {loop.path for loop in summary.loops.values()}
    inner = {
        row.path
        for row in summary.sections
        if any(row.path[:-n] in steps for n in range(1, len(row.path)))
    }

    def line(row: SectionRow) -> Line:
        name = row.path[-1] + _OVERLAP * row.overlapping
        name += f" ({row.errors:,} failed)" if row.errors else ""
        name += " (outside the step)" * (row.paused and row.path in inner)
        usual = in_a_step.get(row.path, row)
        times = map(duration, (row.total_s, usual.p50_s, usual.p95_s))
        return Line([name, f"{row.count:,}", *times, percent(row.share)], row.share, row.category)

    def rest(name: str, seconds: float) -> Line:
        share = seconds / run.total_s if run.total_s else None
        return Line([name, "", duration(seconds), "", "", percent(share)], share, minor=True)

    lines = _walk(
        summary.sections,
        (),
        lambda row: row.total_s,
        line,
        rest,
        lambda row: row.self_s if row else None,
        full,
    )
    lines.append(
        Line(["Total" + _OVERLAP * run.overlapping, "", duration(run.total_s), "", "", ""])
    )
    lines.append(Line(["Outside sections", "", duration(run.outside_s), "", "", ""], minor=True))
    notes = []
    if run.overlapping or any(row.overlapping for row in summary.sections):
        notes.append("* The sections under it overlap in time, and may add up to more.")
    subtitle = f"summed over {len(summary.ranks):,} ranks" if summary.ranks else "whole run"
    subtitle += "; median and p95 are of the time in a step" * bool(in_a_step)
    table = Table(["Section", "Calls", "Total", "Median", "p95", "% total"], lines)
    return Panel("Sections", subtitle, [table], notes)


def _loop(name: str, summary: Summary, full: bool) -> Panel:
    loop = summary.loops[name]
    left_out = {
        "warm-up": loop.warmup_steps,
        "failed": loop.failed_steps,
        "interrupted": loop.interrupted_steps,
    }
    reasons = ", ".join(f"{count:,} {why}" for why, count in left_out.items() if count)
    subtitle = _plural(loop.steps, "step") + (f", {loop.steady_steps:,} steady" * bool(reasons))
    subtitle += f" ({reasons})" * bool(reasons)
    overall = ", ".join(
        f"{rate(value)} {unit}/s" for unit, value in loop.overall_throughput.items() if value
    )
    notes = []
    if not loop.steady_steps:
        notes.append(f"{_pace(loop)}.")
        notes += ["Run longer, or lower warmup_steps, for steady figures."] * bool(
            loop.warmup_steps
        )
    origins = {unit: text for unit, text in loop.counted_from.items() if "script's own" not in text}
    if loop.device_flops_per_s is not None:
        run, flops = summary.run, f"{loop.device_flops_per_s / 1e12:.4g} TFLOP/s on each device"
        source = f"{run.device_name}, dense {run.precision}" if run.precision else "peak_flops"
        if run.peak_flops:
            flops += f", of a peak of {run.peak_flops / 1e12:,.4g} ({source})"
        notes.append(f"{flops}.")
    if origins:
        counted = "; ".join(f"{unit} from {text}" for unit, text in origins.items())
        notes.append(f"Counted: {counted}.")
    if overall and name == summary.run.main_loop and loop.steady_steps and full:
        notes.append(f"Overall (by wall time): {overall}.")
    tables = [_figures(loop), *[_split(loop)] * full] if loop.steady_steps else []
    return Panel(f"Loop {name}", subtitle, [table for table in tables if table.lines], notes)


def _loader(loader: Loader) -> Panel:
    facts = [_plural(loader.workers, "worker"), f"{duration(loader.batch_s)} a batch"]
    facts += [f"{percent(loader.busy_share)} busy"] * (loader.busy_share is not None)
    facts += [f"{_plural(loader.workers_needed or 0, 'worker')} needed"] * (
        loader.workers_needed is not None
    )
    lines = [
        Line(
            [part.path[-1], duration(part.mean_s), percent(part.share)],
            part.share,
            "data",
            (False,) * (len(part.path) - 1),
        )
        for part in loader.parts
    ]
    table = Table(["Making a batch", "Mean", "% batch"], lines)
    return Panel(f"Loader of {loader.loop}", ", ".join(facts), [table] * bool(lines))


def _job(job: Job, full: bool) -> Panel:
    subtitle = f"{_plural(job.attempts, 'attempt')}, {duration(job.wall_s)}"
    subtitle += f", goodput {percent(job.goodput)}"
    parts = {name: s / job.wall_s for name, s in job.parts_s.items() if s and job.wall_s}
    lines = [
        Line([name, duration(job.parts_s[name]), percent(share)], share)
        for name, share in parts.items()
    ]
    words = ", ".join(
        f"{name} {duration(job.parts_s[name])}" for name in parts if parts[name] >= 0.001
    )
    tables = [Table(["Part", "Time", "% job"], lines)] * (full and bool(lines))
    return Panel(f"Job {job.name or ''}".strip(), subtitle, tables, [f"{words}."] * (not full))


def what_it_was(summary: Summary) -> dict[str, str]:
    run = summary.run
    loader = next((each for each in summary.loaders if each.loop == run.main_loop), None)
    busy = run.machine_busy_share
    facts = {
        "command": run.command,
        "started": run.started_at
        and time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(run.started_at)),
        "host": run.host,
        "device": run.device_name or run.device,
        "ranks": run.world_size,
        **run.versions,
        "batch size": loader and loader.batch_size,
        "workers": loader and loader.workers,
        "other processes": None if busy is None else f"{busy:.0%} of the cores",
    }
    return {name: str(value) for name, value in facts.items() if value is not None}


def _about(summary: Summary) -> Panel:
    return Panel(
        "Run", "", notes=[f"{name}: {value}" for name, value in what_it_was(summary).items()]
    )


def _category_ratios(summary: Summary) -> str:
    shares: defaultdict[str, float] = defaultdict(float)
    for row in summary.categories:
        shares[row.category] += row.share_of_total or 0
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:6]
    return ", ".join(f"{name} {percent(shares[name])}" for name in largest if shares[name])


def _figures(loop: Loop) -> Table:
    def times(label: str, t: Times) -> Line:
        return Line([label, *map(duration, (t.mean, t.min, t.p50, t.p95, t.p99, t.max))])

    lines = [times("Step time", loop.step_s)]
    if loop.data_s.mean is not None:
        lines.append(times("Data wait", loop.data_s))
    for unit, rates in loop.throughput.items():
        lines.append(
            Line([f"{unit}/s", rate(rates.mean), rate(rates.min), "", "", "", rate(rates.max)])
        )
    return Table(["Steady", "Mean", "Min", "Median", "p95", "p99", "Max"], lines)


def _split(loop: Loop) -> Table:
    step_s = loop.step_s.mean

    def line(part: StepPart) -> Line:
        cells = [part.path[-1], duration(part.mean_s), duration(part.p50_s), percent(part.share)]
        return Line(cells, part.share, part.category)

    def rest(name: str, seconds: float) -> Line:
        share = seconds / step_s if step_s else None
        return Line([name, duration(seconds), "", percent(share)], share, minor=True)

    def other(part: StepPart | None) -> float | None:
        if part is None:
            return loop.other_s
        inside = sum(each.mean_s for each in loop.sections if each.path[:-1] == part.path)
        return max(0.0, part.mean_s - inside)

    lines = _walk(loop.sections, loop.path, lambda part: part.mean_s, line, rest, other)
    return Table(["Steady step", "Mean", "Median", "% step"], lines)


def _categories(summary: Summary) -> Panel:
    rows = summary.categories
    lines = [
        Line(
            [
                row.category,
                row.name,
                duration(row.total_s),
                percent(row.share_of_category),
                percent(row.share_of_total),
            ],
            row.share_of_total,
            row.category,
        )
        for row in rows[:_MAX_CATEGORY_ROWS]
    ]
    if hidden := rows[_MAX_CATEGORY_ROWS:]:
        spent, share = sum(r.total_s for r in hidden), sum(r.share_of_total or 0 for r in hidden)
        cells = ["", f"({len(hidden):,} more)", duration(spent), "", percent(share)]
        lines.append(Line(cells, share, minor=True))
    table = Table(["Category", "Name", "Time", "% category", "% total"], lines, labels=2)
    return Panel("Categories", "self time, largest first", [table])


def _ranks(summary: Summary, full: bool) -> Panel:
    columns: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for row in summary.ranks:
        if row.step_s is not None:
            columns["whole step"].append((row.step_s, row.rank))
        if row.work_s is not None:
            columns["work, less waits"].append((row.work_s, row.rank))
        for path, seconds in row.sections.items():
            columns[path].append((seconds, row.rank))
    other = [(row.other_s, row.rank) for row in summary.ranks if row.other_s is not None]
    lines = []
    shown = [*columns.items()][: _ROOM[full][0]] + [("Other", other)] * bool(other)
    if not full:  # the step, its work, and where the ranks differ most
        apart = sorted(shown[2:], key=lambda item: min(item[1])[0] - max(item[1])[0])
        shown = shown[:2] + [item for item in shown[2:] if item in apart[:2]]
    for path, times in shown:
        (low, fastest), (high, slowest) = min(times), max(times)
        middle = duration(median(seconds for seconds, _ in times))
        lines.append(
            Line([path, duration(low), str(fastest), middle, duration(high), str(slowest)])
        )
    table = Table(["Mean a step", "Fastest", "on rank", "Median", "Slowest", "on rank"], lines)
    main, notes = summary.loops.get(summary.run.main_loop or ""), []
    if main and main.rank_slowdown:
        notes.append(f"A step takes {main.rank_slowdown:.2f} times as long as with equal work.")
    return Panel("Ranks", f"steady steps of {summary.run.main_loop}", [table] * bool(lines), notes)


def _notes(summary: Summary) -> Iterator[str]:
    run = summary.run
    yield from run.notes
    if (run.overhead_share or 0) >= 0.01 and run.wall_s >= 0.1:
        yield f"The timer itself took about {percent(run.overhead_share)} of this run."
    if run.peak_memory_bytes:
        device = f" on {run.device} ({run.device_name})" * bool(run.device_name)
        yield f"Peak memory{device}: {size(run.peak_memory_bytes)} in tensors."
    if summary.syncs is not None:
        lines = [f"{source_line(s.file, s.line)} ({s.per_step:g} a step)" for s in summary.syncs]
        yield f"The host waits for the GPU at: {', '.join(lines) or 'no line'}."
    if fallbacks := summary.run.host_fallbacks:
        counts = ", ".join(f"{count:,} ({reason})" for reason, count in fallbacks.items())
        yield f"Sections timed by the host's clock, not the device's: {counts}."
    if compiles := summary.compiles:
        yield (
            f"torch.compile: {_plural(compiles.graphs, 'graph')} with "
            f"{_plural(compiles.operators, 'operator')}, compiled in {duration(compiles.total_s)}."
        )
    for choice in summary.choices:
        yield (
            f"{choice.name} chose the {choice.decision}: baseline {duration(choice.baseline_s)}, "
            f"candidate {duration(choice.candidate_s)} a call."
        )


def traces_line(summary: Summary) -> str | None:
    export = summary.export
    if export is None:
        return None
    if export.destination is None:
        return "Traces: none sent. Set OTEL_EXPORTER_OTLP_ENDPOINT to see the steps in Jaeger."
    traced = export.sent + export.dropped + export.pending
    share = percent(traced / (traced + export.not_traced)) if traced else "0%"
    line = f"Traces: {_plural(export.sent, 'span')} sent to {export.destination}"
    line += f", {export.dropped:,} lost" if export.dropped else ""
    line += f", {export.pending:,} on the way" if export.pending else ""
    return f"{line} ({share} traced)."


def jaeger_links(summary: Summary, ui_url: str, since_us: int, until_us: int) -> list[str]:
    run, page = summary.run, urlsplit(ui_url)
    base = f"{page.scheme}://{page.netloc.rpartition('@')[2]}{page.path.rstrip('/')}"  # no secrets
    query = {
        "service": run.service,
        "tags": json.dumps({"steptime.run_id": run.id}, separators=(",", ":")),
        "limit": 200,
        "lookback": "custom",
        "start": since_us,
        "end": until_us,
    }
    links = [f"This run: {base}/search?{urlencode(query, quote_via=quote)}"]
    slowest = summary.loops[run.main_loop].slowest if run.main_loop else ()
    for step in slowest:
        if step.trace_id:
            label = "Slowest step" if step is slowest[0] else "Slowest traced step"
            links.append(f"{label} ({step.step}): {base}/trace/{step.trace_id}")
            break
    return links


def printable(text: str) -> str:
    """As typed, but for what would move a terminal's cursor or break a line."""
    return "".join(
        each if each.isprintable() or each == "\u200d" else repr(each)[1:-1] for each in text
    )
