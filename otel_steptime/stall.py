"""The hang watch: says where a step is stuck, while it still is."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterator

from opentelemetry.trace import Link, Status, StatusCode

from otel_steptime import attributes
from otel_steptime.diagnostics import OwnThread, describe
from otel_steptime.fold.finished import FinishedSection
from otel_steptime.fold.placing import StepPlacer
from otel_steptime.fold.tree import Node, Tree
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.tape import Block, Notes, StepId
from otel_steptime.stats.units import duration

_FRAMES_SHOWN = 15

Lineage = list[Block]  # a running block and those around it, outermost first


def running(recorder: Recorder, placer: StepPlacer) -> list[Lineage]:
    """Each block that is running, the latest last."""
    inferred = placer.running_step()
    found = [[inferred, *inferred.ancestors()][::-1]] if inferred else []
    return found + [placer.lineage(block) for block in list(recorder.open) if not block.hidden]


def step_of(lineage: Lineage) -> StepId | None:
    return next((block.step for block in reversed(lineage) if block.is_step), None)


def path_of(lineage: Lineage) -> list[str]:
    return [describe(block.name) for block in lineage]


class StallWatch:
    def __init__(self, recorder: Recorder, after_s: float) -> None:
        self._recorder = recorder
        self._after_ns = after_s * 1e9
        self._told: set[StepId | None] = set()

    def check(self, lineages: list[Lineage]) -> Iterator[tuple[str, FinishedSection]]:
        """The text and the span for each step that has newly been open for too long."""
        now = self._recorder.clock()
        steps = {each[-1].step: each for each in lineages if each[-1].is_step}
        self._told &= steps.keys()
        # A validation pass that keeps stepping is no hang of the step around it.
        busy = {step_of(each[:-1]) for each in steps.values()}
        for step_id, (*_, step) in steps.items():
            waited = now - max(step.start_ns, step.inner_ended_ns)
            if step_id and waited >= self._after_ns and step_id not in self._told | busy:
                self._told.add(step_id)
                inside = [each for each in lineages if step_of(each) == step_id]
                yield self._describe(step_id, step, inside, now)

    def _describe(
        self, step_id: StepId, step: Block, inside: list[Lineage], now: int
    ) -> tuple[str, FinishedSection]:
        open_for = duration((now - step.start_ns) / 1e9)
        headline = f"step {step_id.number} of {step_id.loop} has been open for {open_for}"
        sections = [
            f"  {'/'.join(path_of(each))}  {duration((now - each[-1].start_ns) / 1e9)}"
            for each in inside
        ]
        notes, stacks = Notes(), _stacks()
        notes.status = Status(StatusCode.ERROR, headline)
        notes.links = (Link(self._recorder.span_context(step)),)
        notes.attributes = {
            attributes.STEP: step_id.number,
            attributes.STALLED_IN: attributes.join_path(path_of(inside[-1])),
            attributes.STACKS: stacks,
        }
        node, key = Node(Tree().root, "stall", "other", 0), ("stall", step_id)
        span = FinishedSection(node, step.start_ns, now - step.start_ns, key, notes=notes)
        return "\n".join([f"steptime: {headline}. Open sections:", *sections, stacks]), span


def _stacks() -> str:
    frames = sys._current_frames()
    return "\n".join(
        f"Thread {thread.name}:\n"
        + "".join(traceback.format_stack(frames[thread.ident], _FRAMES_SHOWN)).rstrip()
        for thread in threading.enumerate()
        if thread.ident in frames and not isinstance(thread, OwnThread)
    )
