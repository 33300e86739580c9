"""The report as one offline page."""

from __future__ import annotations

from html import escape
from importlib.resources import files

from otel_steptime.report import charts, tables
from otel_steptime.stats.model import Summary
from otel_steptime.stats.units import duration, percent, rate

_MAX_CHARTS = 4


def render(summary: Summary) -> str:
    name, facts = tables.headline(summary)
    body = (
        _body(summary) if summary.sections else f"<p>{escape(tables.nothing_recorded(summary))}</p>"
    )
    style = files("otel_steptime.report").joinpath("report.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(name)}: where the time went</title>
<style>{style}</style>
<main>
<header><h1>{escape(name)}</h1><p>{escape(facts)}</p></header>
{body}
</main>
</html>"""


def _section(title: str, subtitle: str, content: str) -> str:
    heading = f"<h2>{escape(title)} <small>{escape(subtitle)}</small></h2>" if title else ""
    return f"<section>{heading}{content}</section>\n"


def _body(summary: Summary) -> str:
    colour = charts.Palette()
    findings = "".join(
        f'<p class="finding"><b>{escape(each.kind)}</b> {escape(each.message)}</p>'
        for each in summary.findings
    )
    parts = [
        _section("Findings", "", findings or "<p>Nothing stands out.</p>"),
        _key_figures(summary),
    ]
    for name, loop in list(summary.loops.items())[:_MAX_CHARTS]:
        if len(loop.history) > 1:
            parts.append(
                _section(f"Step time of {name}", "steady steps", charts.history(loop, colour))
            )
    parts.append(_section("Where the time went", "whole run", charts.flame(summary, colour)))
    if summary.ranks:
        parts.append(_section("Ranks by section", "mean a step", charts.heat_map(summary)))
    for block in tables.blocks(summary):
        content = "".join(map(_table, block.tables))
        content += "".join(f"<p>{escape(note)}</p>" for note in block.notes)
        parts.append(_section(block.title, block.subtitle, content))
    main = summary.loops.get(summary.run.main_loop or "")
    if main and main.slowest:
        parts.append(
            _section("Slowest steps", "on one scale", charts.timelines(main.slowest, colour))
        )
    return "".join(parts) + f"<footer>{escape(tables.traces_line(summary) or '')}</footer>"


def _key_figures(summary: Summary) -> str:
    main = summary.loops.get(summary.run.main_loop or "")
    if main is None or main.step_s.mean is None:
        return ""
    figures = [(duration(main.step_s.mean), "a steady step")]
    figures += [
        (rate(rates.mean), f"{unit}/s") for unit, rates in list(main.throughput.items())[:2]
    ]
    if main.data_share is not None:
        figures.append((percent(main.data_share), "waiting for data"))
    cells = "".join(f"<div><b>{value}</b>{escape(label)}</div>" for value, label in figures)
    return f'<div class="figures">{cells}</div>'


def _table(table: tables.Table) -> str:
    def cell(tag: str, index: int, words: str, indent: int = 0) -> str:
        style = f' style="padding-left:{min(indent, 12) + 0.5}em"' if indent and not index else ""
        kind = ' class="words"' if index < table.labels else ""
        return f"<{tag}{kind}{style}>{escape(tables.printable(words))}</{tag}>"

    rows = ["<tr>" + "".join(cell("th", *pair) for pair in enumerate(table.columns)) + "</tr>"]
    for line in table.lines:
        cells = "".join(cell("td", *pair, len(line.branches)) for pair in enumerate(line.cells))
        rows.append(('<tr class="minor">' if line.minor else "<tr>") + cells + "</tr>")
    return f'<div class="scroll"><table>{"".join(rows)}</table></div>'
