"""Runs every rule over the totals, and ranks the findings by what they cost the whole job."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from otel_steptime.aggregate.totals import Finding, Totals
from otel_steptime.report.rule_data_bound import data_bound, restarting_workers
from otel_steptime.report.rule_hot_layer import hot_layer
from otel_steptime.report.rule_hot_line import hot_line, hot_line_between_steps
from otel_steptime.report.rule_launch_bound import idle_gpu, launch_bound
from otel_steptime.report.rule_memory_growth import URGENT_S, memory_growth
from otel_steptime.report.rule_mistakes import mistakes
from otel_steptime.report.rule_overhead import overhead
from otel_steptime.report.rule_recompiles import recompiles
from otel_steptime.report.rule_slow_steps import slow_steps
from otel_steptime.report.rule_slowdown import slowdown
from otel_steptime.report.rule_stuck import stuck_alone
from otel_steptime.report.rules import TIP, Rule

# Causes come before symptoms, since of two findings on the same thing the earlier one stays.
RULES: list[Rule] = [
    stuck_alone,
    memory_growth,
    mistakes,
    data_bound,
    restarting_workers,
    launch_bound,
    idle_gpu,
    slowdown,
    overhead,
    hot_layer,
    hot_line,
    hot_line_between_steps,
    slow_steps,
    recompiles,
]
# Where a finding of unknown gain ranks, as a share of the run.
_RANK_OF_UNKNOWN_GAIN = {"mistake": 0.25, TIP: 0.05}
# For a mistake's cause: the kind of finding that is only its symptom.
_SYMPTOMS = {
    "cpu_autocast": "hot_layer",
    "hooks": "slowdown",
    "subnormals": "slowdown",
    "loader_restart": "data_bound",
    "tensor_indices": "data_bound",
}


def find(totals: Totals) -> tuple[Finding, ...]:
    """Return the monitors' findings and the rules', with one for each cause."""
    found: list[Finding] = []
    for finding in [*totals.findings, *(each for rule in RULES for each in rule(totals))]:
        at = next((at for at, each in enumerate(found) if _has_same_cause(each, finding)), None)
        if at is None:
            found.append(finding)
        elif finding.saves_share and _have_one_fix(found[at], finding):
            found[at] = _combined(found[at], finding)
    return largest_first(found, job_over_run(totals))


def _has_same_cause(earlier: Finding, later: Finding) -> bool:
    if earlier.experiment == later.experiment == "persistent_workers":
        return True
    if earlier.facts.get("cause") == "loader_restart" and later.experiment == "persistent_workers":
        return earlier.loop == later.loop
    if earlier.facts.get("cause") == later.facts.get("cause") == "validation_graphs":
        return True
    if _SYMPTOMS.get(earlier.facts.get("cause") or "") == later.kind:
        return earlier.loop in (None, later.loop)
    places = [(each.facts.get("file"), each.facts.get("line")) for each in (earlier, later)]
    if earlier.kind in (later.kind, TIP) or places[0] != places[1] or places[0][0] is None:
        return False
    return (earlier.saves_share or 1) > (later.saves_share or 0) / 2


def _have_one_fix(first: Finding, second: Finding) -> bool:
    return first.experiment is not None and first.experiment == second.experiment


def _combined(first: Finding, second: Finding) -> Finding:
    """Combine two findings with one fix, keeping the first that has measured a gain.

    The gain is the sum for two loops, or the larger one for the same loop.
    """
    if first.saves_share is None:
        return second
    gains = first.saves_share, second.saves_share or 0
    share = max(gains) if first.loop == second.loop else min(1.0, sum(gains))
    return dataclasses.replace(first, saves_share=share)


def job_over_run(totals: Totals) -> float:
    job_ns = sum(each.wall_ns for each in (*totals.earlier, totals.attempt) if each)
    return job_ns / totals.wall_ns if job_ns and totals.wall_ns else 1


def largest_first(findings: Iterable[Finding], job_length: float = 1) -> tuple[Finding, ...]:
    """Sort the findings by gain, after those that end the job: no memory, a hang or a fast leak.

    An overhead's gain is a share of the job, which is `job_length` times as long as the run.
    """

    def order(finding: Finding) -> tuple[bool, bool, float]:
        left_s, share = finding.facts.get("time_left_s"), finding.saves_share
        if share is None:
            share = _RANK_OF_UNKNOWN_GAIN.get(finding.kind, 0)
        whole = job_length if finding.kind == "overhead" else 1
        is_fatal = finding.kind in ("out_of_memory", "stuck")
        return not is_fatal, left_s is None or left_s >= URGENT_S, -share * whole

    return tuple(sorted(findings, key=order))
