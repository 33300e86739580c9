"""The hang watch: says where a step is stuck, while it still is."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterator

from opentelemetry.trace import Link, Status, StatusCode

from otel_steptime import attributes
from otel_steptime.diagnostics import OwnThread
from otel_steptime.summary.units import duration
from otel_steptime.timing.record import Record, StepFacts
from otel_steptime.timing.recorder import Recorder
from otel_steptime.timing.tree import Node

_FRAMES_SHOWN = 15


class StallWatch:
    def __init__(self, recorder: Recorder, after_s: float) -> None:
        self._recorder = recorder
        self._after_ns = after_s * 1e9
        self._told: set[StepFacts] = set()

    def check(self) -> Iterator[tuple[str, Record]]:
        """The text and the span for each step that has newly been open for too long."""
        recorder = self._recorder
        running: list[Record] = list(recorder.open)
        now = recorder.clock()
        steps = {each.notes.step: each for each in running if each.notes and each.notes.step}
        self._told &= steps.keys()
        busy = {record.parent.enclosing_step for record in steps.values()}
        for facts, step in steps.items():
            # A validation pass that keeps stepping is no hang of the step around it.
            waited = now - max(step.start_ns, facts.inner_ended_ns)
            if waited >= self._after_ns and facts not in self._told and facts not in busy:
                self._told.add(facts)
                inside = [each for each in running if each.enclosing_step is facts]
                yield self._describe(facts, step, inside, now)

    def _describe(
        self, facts: StepFacts, step: Record, inside: list[Record], now: int
    ) -> tuple[str, Record]:
        open_for = duration((now - step.start_ns) / 1e9)
        headline = f"step {facts.number} of {facts.loop} has been open for {open_for}"
        sections = [
            f"  {'/'.join(each.node.path)}  {duration((now - each.start_ns) / 1e9)}"
            for each in inside
        ]
        stacks = _stacks()
        root = self._recorder.root
        span = Record.of(Node(root.node, "stall", "other", 0), root, step.start_ns)
        span.end_ns = now
        notes = span.noted()
        notes.status = Status(StatusCode.ERROR, headline)
        notes.links = (Link(self._recorder.listener.span_context(step)),)
        notes.attributes = {
            attributes.STEP: facts.number,
            attributes.STALLED_IN: attributes.join_path(inside[-1].node.path),
            attributes.STACKS: stacks,
        }
        return "\n".join([f"steptime: {headline}. Open sections:", *sections, stacks]), span


def _stacks() -> str:
    frames = sys._current_frames()
    return "\n".join(
        f"Thread {thread.name}:\n"
        + "".join(traceback.format_stack(frames[thread.ident], _FRAMES_SHOWN)).rstrip()
        for thread in threading.enumerate()
        if thread.ident in frames and not isinstance(thread, OwnThread)
    )
