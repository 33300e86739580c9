"""What is known about one timed block. The summary and the export both read this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Link, Status

    from otel_steptime.timing.device import Boundary, Download
    from otel_steptime.timing.tree import Node


class Record:
    """One timed block. Whatever most blocks lack is in `notes`, which keeps them cheap."""

    __slots__ = (
        "busy",
        "counted",
        "end_ns",
        "node",
        "notes",
        "outer",
        "parent",
        "start_ns",
        "trace",
    )

    node: Node
    parent: Record  # for a top-level block, the run's root, which is its own parent
    trace: Trace | None  # None until a trace's only block gets a child or an id
    start_ns: int
    end_ns: int | None
    busy: list[int] | None  # when its children ran: start, end, start, end...
    outer: Context | None  # the OpenTelemetry context that it started in
    notes: Notes | None
    counted: bool  # it is in the summary

    @staticmethod
    def of(node: Node, parent: Record | None, start_ns: int) -> Record:
        record = Record()
        record.node = node
        record.parent = parent or record
        record.start_ns = start_ns
        record.trace = record.end_ns = record.busy = record.outer = record.notes = None
        record.counted = False
        return record

    @property
    def duration_ns(self) -> int:
        return 0 if self.end_ns is None else self.end_ns - self.start_ns

    @property
    def enclosing_step(self) -> StepFacts | None:
        """The innermost step that this block is, or is in."""
        return self.trace.step if self.trace else None

    def noted(self) -> Notes:
        if self.notes is None:
            self.notes = Notes()
        return self.notes

    def traced(self) -> Trace:
        if self.trace is None:
            self.trace = Trace(self.node)
        return self.trace


@dataclass(slots=True, eq=False)
class Notes:
    """The rare facts about a block."""

    step: StepFacts | None = None  # set where the block is a step
    pause: bool = False
    failed: bool = False
    discarded: bool = False  # it turned out not to have happened: a fetch from an empty loader
    gc_ns: int = 0  # in a step or a pause, once it has ended

    began: Boundary | None = None
    ended: Boundary | None = None
    host_ns: int | None = None
    device_ns: int | None = None
    device_starved: bool = False  # the device had nothing queued at either end
    fallback: str | None = None  # why the host's time stands in for the device's
    downloads: tuple[Download, ...] = ()

    span_id: int = 0
    name: str | None = None
    attributes: dict[str, Any] | None = None
    events: tuple[tuple[str, dict[str, Any], int], ...] = ()
    links: tuple[Link, ...] = ()
    status: Status | None = None


class Trace:
    """The blocks of one step, or of one outermost section outside any step."""

    __slots__ = ("ended", "id", "node", "notable", "sampled", "sent", "spans", "step")

    def __init__(self, node: Node, step: StepFacts | None = None) -> None:
        self.node = node
        self.step = step
        self.spans: list[Record] | None = []  # None once the root has been counted
        self.ended = 0  # blocks that ended and found no room in `spans`
        self.id = 0
        self.sampled: bool | None = None
        self.notable = False  # it holds something that is worth tracing whatever the stride
        self.sent = False


@dataclass(slots=True, eq=False)
class StepFacts:
    """What a step has beyond a section."""

    loop: str
    number: int
    ordinal: int = 0  # among its loop's steps in this run
    lap: int = 0  # how often the loop's numbers have gone back
    length: int | None = None  # the number that the loop will stop at, where known
    interrupted: bool = False
    saw_error: bool = False  # an exception left one of its sections
    gc_ns: int = 0
    inner_ended_ns: int = 0  # when a nested loop last ended a step
    counts: dict[str, float] = field(default_factory=dict)
    uncounted: frozenset[str] = frozenset()  # units whose amount is unknown

    # The summary fills these in.
    parts: dict[Node, int] = field(default_factory=dict)
    waiting: dict[Record, dict[Node, int]] = field(default_factory=dict)  # by open section
    warmup: bool | None = None
    completed: bool = False
    paused_ns: int = 0
    pauses: list[int] | None = None  # when: start, end, start, end...
    stated_paused_ns: int | None = None  # by a span, whose pauses may be in other traces
    inner_loops: frozenset[Node] = frozenset()
    overlap_ns: int = 0
    time_ns: int = 0
    data_ns: int | None = None

    # And the export these.
    slow: bool = False
    trace_id: str | None = None
