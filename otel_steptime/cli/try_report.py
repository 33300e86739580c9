"""The result of `steptime try`, as JSON and as panels for text and Markdown."""

from __future__ import annotations

from statistics import fmean
from typing import Any

from otel_steptime._util.units import duration, own_line, rate
from otel_steptime.cli.try_search import Arm, Search
from otel_steptime.cli.try_statistics import seconds_per_step
from otel_steptime.report.layout import Panel, Table, TableRow
from otel_steptime.report.speedup import FASTER, NO_CLEAR_CHANGE, SLOWER, Speedup, speedup_keys

_LOSSES = {
    "identical": "losses identical",
    "close": "losses close",
    "unknown": "losses not compared",
}


def to_dict(search: Search) -> dict[str, Any]:
    """Return the JSON form, from which the others are made too."""
    results, best = search.baseline.results, search.best()
    step_s = fmean(map(seconds_per_step, results))
    throughput = {unit: amount / step_s for unit, amount in results[0].work.items()}
    return {
        "schema": 1,
        "baseline": {"step_s": step_s, "throughput": throughput},
        "experiments": [_experiment(search, arm) for arm in search.singles],
        "best": best and {"names": list(best.names), **speedup_keys(search.speedup_of(best))},
    }


def _experiment(search: Search, arm: Arm) -> dict[str, Any]:
    name, verdict = arm.names[0], search.verdict_of(arm)
    file, line = search.survey.lines.get(name, (None, None))
    applies = arm.experiments and not arm.obstacle
    return {
        "name": name,
        "verdict": verdict,
        **speedup_keys(search.speedup_of(arm)),
        "results": search.results_of(arm),
        "reason": _reason(search, arm, verdict),
        "edit": arm.experiments[0].edit() if applies else None,
        "file": file if applies else None,
        "line": line if applies else None,
    }


def _reason(search: Search, arm: Arm, verdict: str) -> str | None:
    if verdict == "changes_results":
        return arm.data_change or "its losses differ from the baseline's"
    if verdict == "not_tried" and arm.is_out_of_time and not arm.results:
        return "its first trial did not end within the budget"
    if verdict == "not_tried":
        return "its samples could not be checked" if arm.results else "there was no time for it"
    if verdict == "faster" and arm.is_slow_to_start:
        return f"it pays after {search.steps_to_pay_off(arm):,} steps"
    if verdict == "faster" and arm.experiments:
        return arm.experiments[0].condition
    return arm.obstacle or arm.failure


def panels(result: dict[str, Any], *, with_all: bool) -> list[Panel]:
    """`with_all` also lists the experiments that do not apply."""
    tried = [x for x in result["experiments"] if with_all or x["verdict"] != "not_applicable"]
    tried.sort(key=lambda each: each["verdict"] != FASTER)
    table = Table(["Experiment", "Result", ""], list(map(_row, tried)), labels=3)
    best = result["best"]["names"] if result["best"] else ()
    edits = [_edit(x) for x in tried if x["edit"] and (x["verdict"] == FASTER or x["name"] in best)]
    return [
        Panel(notes=[_opening(result)]),
        *([Panel(tables=[table])] if tried else []),
        *([Panel("Edits", notes=edits)] if edits else []),
        Panel(notes=[_conclusion(result)]),
    ]


def _row(experiment: dict[str, Any]) -> TableRow:
    name, verdict, reason = experiment["name"], experiment["verdict"], experiment["reason"]
    if verdict == FASTER:
        remark = ", ".join(filter(None, [_LOSSES[experiment["results"]], reason]))
        return TableRow([name, str(_speedup_in(experiment)), remark])
    remark = str(_speedup_in(experiment)) if verdict in (SLOWER, NO_CLEAR_CHANGE) else reason
    return TableRow([name, verdict.replace("_", " "), remark or ""])


def _edit(experiment: dict[str, Any]) -> str:
    place = f" at {own_line(experiment['file'], experiment['line'])}" if experiment["file"] else ""
    return f"{experiment['name']}{place}: `{experiment['edit']}`"


def _speedup_in(entry: dict[str, Any]) -> Speedup:
    return Speedup(entry["speedup"], entry["speedup_low"], entry["speedup_high"])


def _opening(result: dict[str, Any]) -> str:
    baseline = result["baseline"]
    rates = [f"{rate(x)} {unit}/s" for unit, x in baseline["throughput"].items() if unit != "steps"]
    return f"Baseline: {', '.join([duration(baseline['step_s']) + ' per step', *rates[:2]])}."


def _conclusion(result: dict[str, Any]) -> str:
    if all(each["speedup"] is None for each in result["experiments"]):
        return "No change was measured."
    if (best := result["best"]) is None:
        return "Nothing that was tried is clearly faster."
    gain = f"{best['speedup']:.{1 if best['speedup'] >= 1.5 else 2}f} times as fast"
    interval = f"({best['speedup_low']:.2f} to {best['speedup_high']:.2f})"
    if len(best["names"]) == 1:
        return f"Best: {gain} {interval}, with {best['names'][0]}."
    return f"Together: {gain} {interval}, with {' + '.join(best['names'])}."
