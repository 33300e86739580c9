"""The HTML report's pictures. They are plain elements, so the page needs no script."""

from __future__ import annotations

import math
from collections import defaultdict
from html import escape
from statistics import median

from otel_steptime.stats.model import Loop, SlowestStep, Summary
from otel_steptime.stats.totals import Path
from otel_steptime.stats.units import duration, percent

_COLOURS = 7
_MAX_DEPTH = 12
_MAX_RANKS = 32


class Palette:
    """One colour a section name, the same in every picture."""

    def __init__(self) -> None:
        self._given = {"data": 0, "forward": 1, "backward": 2, "optimizer": 3}

    def __call__(self, name: str) -> str:
        index = self._given.setdefault(name, 4 + (len(self._given) - 4) % (_COLOURS - 4))
        return f"var(--c{index})"


def history(loop: Loop, colour: Palette) -> str:
    points = loop.history
    weight: defaultdict[str, float] = defaultdict(float)
    for point in points:
        for name, seconds in point.sections.items():
            weight[name] += seconds
    largest = sorted(weight, key=weight.__getitem__, reverse=True)[:_COLOURS]
    names = [name for name in weight if name in largest]
    # One huge spike must not flatten the rest: it runs off the top, and is named below.
    worst = max(points, key=lambda point: point.max_s)
    top = _round_up(
        min(worst.max_s, 3 * median(point.mean_s for point in points)) or worst.max_s or 1
    )
    columns = []
    for point in points:
        stack = [(colour(name), point.sections.get(name, 0)) for name in names]
        stack.append(("var(--rest)", point.mean_s - sum(seconds for _, seconds in stack)))
        stack.append(("var(--spike)", point.max_s - point.mean_s))
        bars = "".join(
            f'<i style="height:{100 * seconds / top:.2f}%;background:{fill}"></i>'
            for fill, seconds in stack
            if seconds / top > 0.0005
        )
        tip = f"step {point.max_step}: {duration(point.max_s)}"
        if point.steps > 1:
            tip = f"{point.steps} steps: mean {duration(point.mean_s)}; slowest is {tip}"
        columns.append(f'<span title="{tip}">{bars}</span>')
    keys = [(colour(name), name) for name in names] + [("var(--rest)", "Other")]
    keys += [("var(--spike)", "slowest in the bar")] * (points[0].steps > 1)
    legend = "".join(
        f'<span><i style="background:{c}"></i>{escape(name)}</span>' for c, name in keys
    )
    return (
        f'<div class="chart"><div class="y"><span>{duration(top)}</span>'
        f"<span>{duration(top / 2)}</span><span>0</span></div>"
        f'<div class="bars">{"".join(columns)}</div><div class="x">'
        f"<span>step {points[0].first_step}</span>"
        f"<span>slowest: step {worst.max_step}, {duration(worst.max_s)}</span>"
        f"<span>{points[-1].first_step}</span></div></div>"
        f'<p class="legend">{legend}</p>'
    )


def _round_up(value: float) -> float:
    step = 10.0 ** math.floor(math.log10(value)) / 2
    return math.ceil(value / step) * step


def _box(name: str, tip: str, left: float, width: float, depth: int, fill: str) -> str:
    return (
        f'<span title="{escape(tip)}" style="left:{100 * left:.3f}%;width:{100 * width:.3f}%;'
        f'top:{depth * 26}px;background:{fill}">{escape(name)}</span>'
    )


def _boxes(boxes: list[str], rows: int) -> str:
    return f'<div class="flame" style="height:{rows * 26}px">{"".join(boxes)}</div>'


def flame(summary: Summary, colour: Palette) -> str:
    in_children: defaultdict[Path, float] = defaultdict(float)
    for row in summary.sections:
        in_children[row.path[:-1]] += row.total_s
    # For each parent: where its next child goes, and the width of a second there.
    places: dict[Path, tuple[float, float]] = {(): (0.0, 1 / (in_children[()] or 1))}
    boxes, depth = [], 0
    for row in summary.sections:
        if row.path[:-1] not in places or len(row.path) > _MAX_DEPTH:
            continue
        left, scale = places[row.path[:-1]]
        width = row.total_s * scale
        places[row.path[:-1]] = (left + width, scale)
        if width >= 0.001:
            places[row.path] = (left, width / max(row.total_s, in_children[row.path]))
            tip = f"{'/'.join(row.path)}: {duration(row.total_s)}, {percent(row.share)}"
            label = f"{row.path[-1]} {percent(row.share)}"
            boxes.append(_box(label, tip, left, width, len(row.path) - 1, colour(row.path[-1])))
            depth = max(depth, len(row.path))
    return _boxes(boxes, depth)


def timelines(steps: tuple[SlowestStep, ...], colour: Palette) -> str:
    ends = (block.start_s + block.duration_s for step in steps for block in step.timeline)
    whole = max([*ends, *(step.step_s for step in steps)]) or 1
    parts = []
    for step in steps:
        trace = f" <code>{escape(step.trace_id)}</code>" if step.trace_id else ""
        parts.append(f"<p><b>Step {step.step}</b> {duration(step.step_s)}{trace}</p>")
        blocks = [block for block in step.timeline if 0 < len(block.path) <= _MAX_DEPTH]
        boxes = [_box("", "the whole step", 0, step.step_s / whole, 0, "var(--rest)")]
        boxes += [
            _box(
                f"{block.path[-1]} {duration(block.duration_s)}",
                f"{'/'.join(block.path)}: {duration(block.duration_s)}",
                block.start_s / whole,
                block.duration_s / whole,
                len(block.path) - 1,
                colour(block.path[-1]),
            )
            for block in blocks
        ]
        parts.append(_boxes(boxes, max((len(block.path) for block in blocks), default=1)))
    return "".join(parts)


def heat_map(summary: Summary) -> str:
    """A cell is as red as its rank is behind the others there, relative to the whole step."""
    ranks = [row for row in summary.ranks if row.step_s]
    paths = list(dict.fromkeys(path for row in ranks for path in row.sections))[:16]
    usual = {
        path: sorted(r.sections.get(path, 0) for r in ranks)[(len(ranks) - 1) // 2]
        for path in paths
    }
    behind = {
        row.rank: [(row.sections.get(path, 0) - usual[path]) / (row.step_s or 1) for path in paths]
        for row in ranks
    }
    shown = set(sorted(behind, key=lambda rank: -max(behind[rank], default=0))[:_MAX_RANKS])
    rows = "".join(
        f"<tr><td>{row.rank} <small>{escape(row.host or '')}</small></td>"
        + "".join(
            f'<td style="background:rgb(229 72 77 / {min(0.75, max(0, late) * 1.5):.2f})">'
            f"{duration(row.sections.get(path))}</td>"
            for path, late in zip(paths, behind[row.rank], strict=True)
        )
        + "</tr>"
        for row in ranks
        if row.rank in shown
    )
    head = "".join(f"<th>{escape(path)}</th>" for path in paths)
    note = f"<p>The {len(shown)} ranks that stand out most.</p>" * (len(ranks) > len(shown))
    table = f'<table class="heat"><tr><th>Rank</th>{head}</tr>{rows}</table>'
    return f'<div class="scroll">{table}</div>{note}'
