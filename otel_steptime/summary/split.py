"""Splits a step's time by section, without its pauses.

A section's parts wait under it until it is counted, since only then is it known whether it was a
pause, or a fetch that found nothing. Then they move up to its parent, or are dropped.
"""

from __future__ import annotations

from otel_steptime.summary import intervals
from otel_steptime.timing.record import Notes, Record, StepFacts
from otel_steptime.timing.tree import Node


def add_section(step: StepFacts, record: Record) -> None:
    inside = step.waiting.pop(record, {})
    if not _left_out(record):
        _add(step, record, record.duration_ns, inside)


def settle(outer: StepFacts, record: Record, notes: Notes) -> None:
    """Settle a pause, or a nested step, with the step around it."""
    step = notes.step
    if notes.pause or (notes.discarded and step is None):
        _pause(outer, record, record.duration_ns, whole=True)
    elif step is not None:
        if not notes.discarded:
            _add(outer, record, step.time_ns, step.parts)
            outer.inner_loops |= {record.node}
        _pause(outer, record, step.paused_ns, whole=False)


def _add(step: StepFacts, record: Record, own_ns: int, inside: dict[Node, int]) -> None:
    parts = _parts_around(step, record)
    parts[record.node] = parts.get(record.node, 0) + own_ns
    for node, spent in inside.items():
        parts[node] = parts.get(node, 0) + spent


def _pause(step: StepFacts, record: Record, paused_ns: int, *, whole: bool) -> None:
    between = []
    above = record.parent
    while not _is_step(above):
        if _left_out(above):
            return  # that pause covers this one
        between.append(above.node)
        above = above.parent
    if not paused_ns:
        return
    step.paused_ns += paused_ns
    if whole:  # pauses that run side by side count once
        step.pauses = step.pauses or []
        if len(step.pauses) >= intervals.MAX_EDGES:
            intervals.compact(step.pauses)
        step.paused_ns -= intervals.insert(
            step.pauses, record.start_ns, record.start_ns + paused_ns
        )
    parts = _parts_around(step, record)
    for node in between:
        parts[node] = parts.get(node, 0) - paused_ns


def _parts_around(step: StepFacts, record: Record) -> dict[Node, int]:
    """Those of the nearest section around `record` that is still to be counted, or the step's."""
    above = record.parent
    while not _is_step(above):
        if not above.counted:
            return step.waiting.setdefault(above, {})
        if _left_out(above):
            return {}
        above = above.parent
    return step.parts


def _is_step(record: Record) -> bool:
    return record.notes is not None and record.notes.step is not None


def _left_out(record: Record) -> bool:
    return record.notes is not None and (record.notes.pause or record.notes.discarded)
