"""A run's open and ended sections, and the way from "ended" to "its times are known"."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from opentelemetry.context import Context, attach, create_key, get_current
from opentelemetry.trace import INVALID_SPAN, set_span_in_context

from otel_steptime.diagnostics import guard, on_own_thread
from otel_steptime.timing.collector import CollectorWatch
from otel_steptime.timing.device import Boundary, Clock
from otel_steptime.timing.device_timer import DeviceTimer, apply_times, is_pending
from otel_steptime.timing.record import Notes, Record
from otel_steptime.timing.tree import Tree

if TYPE_CHECKING:
    from opentelemetry.trace import SpanContext

    from otel_steptime.timing.section import Section

# Ended sections are counted in batches. This many die before they can trigger a collection.
BATCH = 128
MAX_WAITING = 8192
DEVICE_WAIT_S = 5.0

# Where the API keeps the current span, learnt by asking it to put one in an empty context.
(SPAN_KEY,) = set_span_in_context(INVALID_SPAN, Context())


class Listener(Protocol):
    """What the run does with what is recorded."""

    wants_each_step: bool  # its figures as soon as they are known

    def take(self, records: list[Record]) -> None:
        """Count these ended sections. Their times are final. The recorder's lock is held."""

    def span_context(self, record: Record) -> SpanContext: ...

    def between_steps(self) -> None:
        """Called on the job's thread before each step, and after it if it was counted."""

    def fetching(self, loop: str, *, done: bool) -> None: ...


class Observer(Protocol):
    """Sees every section begin and end, at the price of the quick path."""

    def entering(self, section: Section) -> None: ...

    def left(self, section: Section) -> None: ...

    def counting(self, counts: Mapping[str, Any]) -> bool:
        """Whether it keeps this work, for a step that it has yet to begin."""


class LoopState:
    """A loop's numbering, which goes on across epochs."""

    def __init__(self) -> None:
        self.next_number = 0
        self.begun = 0
        self.lap = 0
        self.start: int | None = None


class Recorder:
    def __init__(
        self, clock: Clock, device_timer: DeviceTimer | None, listener: Listener, *, nvtx: bool
    ) -> None:
        self.clock = clock
        self.epoch_ns = time.time_ns() - clock()
        self.device_timer = device_timer
        self.device_in_use: Callable[[], bool] = (
            device_timer.device.in_use if device_timer else bool
        )
        self.listener = listener
        self.nvtx = nvtx
        self.key = create_key("steptime-section")  # a key a run: old contexts go unseen
        self.tree = Tree()
        self.root = Record.of(self.tree.root, None, clock())
        self.open: dict[Section, bool] = {}
        self.ended: list[Record] = []
        self.loops: dict[str, LoopState] = {}
        self.observers: tuple[Observer, ...] = ()
        self.collector = CollectorWatch(clock)
        self._waiting: deque[Record] = deque()
        self._lock = threading.RLock()
        self.draining = False
        # Whether a section needs more than two clock reads. None, the quickest, means never.
        self.needs_more: Callable[[], bool] | None = None
        self.observe(())

    def observe(self, observers: tuple[Observer, ...]) -> None:
        self.observers = observers
        if observers or self.nvtx:
            self.needs_more = lambda: True
        else:
            self.needs_more = self.device_in_use if self.device_timer else None
        if observers:
            self._slow_down_open_sections()

    def _slow_down_open_sections(self) -> None:
        for section in list(self.open):
            section.noted()  # a section with notes ends by the general path

    def innermost(self) -> Section | None:
        """The innermost running section of this thread or task."""
        section: Section | None = get_current().get(self.key)  # type: ignore[assignment]
        while section is not None and section.end_ns is not None:
            section = section.enclosing()
        return section

    def live_context(self) -> Context:
        """The current context, less a section that has ended, as one may on another thread."""
        context = get_current()
        stale: Any = context.get(self.key)
        if stale is None or stale.end_ns is None:
            return context
        live = self.innermost()
        span = (live or INVALID_SPAN) if context.get(SPAN_KEY) is stale else context.get(SPAN_KEY)
        return Context({**context, SPAN_KEY: span, self.key: live})

    def begin_boundary(self, *, outermost: bool = False, step: bool = False) -> Boundary:
        timer = self.device_timer
        if timer is None:
            boundary = Boundary(self.clock())
        else:
            was_used = timer.used
            boundary = timer.begin(outermost=outermost, step=step)
            if timer.used and not was_used:
                self._slow_down_open_sections()
        boundary.gc_ns = self.collector.total_ns
        return boundary

    def end_boundary(self, began: Boundary | None) -> Boundary:
        boundary = self.device_timer.end(began) if self.device_timer else Boundary(self.clock())
        boundary.gc_ns = self.collector.total_ns
        return boundary

    def drain(self) -> None:
        """Pass on what is ready. It waits for nothing, not even for another thread's drain."""
        if self._lock.acquire(blocking=False):
            try:
                self._drain()
            finally:
                self._lock.release()

    @contextmanager
    def settled(self, *, wait_s: float = 0.0, final: bool = False) -> Iterator[None]:
        """Count all that can be, and keep the counts still. `final` gives up on the device."""
        with self._lock:
            if final:
                with guard("reading the device"):
                    self._drain(wait_s)
            self._drain(0.0 if final else wait_s, give_up=final)
            yield

    def _drain(self, wait_s: float = 0.0, *, give_up: bool = False) -> None:
        if self.draining:  # a signal handler or a finalizer has interrupted this very thread
            return
        self.draining = True
        try:
            timer = self.device_timer
            if timer is not None and timer.used and not give_up:
                timer.poll(wait_s)
            batch = self.ended[:]
            del self.ended[: len(batch)]
            if self._waiting or any([record.notes for record in batch]):  # noqa: C419
                self._waiting.extend(batch)
                batch = self._release(wait_s, give_up)
            if batch:
                with guard("counting sections"):
                    self.listener.take(batch)
        finally:
            self.draining = False

    def _release(self, wait_s: float, give_up: bool) -> list[Record]:
        """The waiting sections, in order, up to the first that the device has not reached."""
        ready: list[Record] = []
        waiting = self._waiting
        while waiting:
            notes = waiting[0].notes
            if notes is not None and (notes.ended or notes.downloads):
                if give_up or len(waiting) > MAX_WAITING:
                    for download in notes.downloads:
                        download.give_up()
                elif is_pending(notes) or (notes.downloads and not self._arrived(notes, wait_s)):
                    break
                notes.downloads = ()
                apply_times(waiting[0], notes)
            ready.append(waiting.popleft())
        return ready

    @staticmethod
    def _arrived(notes: Notes, wait_s: float) -> bool:
        return not on_own_thread() and all(download.poll(wait_s) for download in notes.downloads)

    def end_open_sections(self) -> None:
        outermost = self.innermost()
        while outermost is not None and outermost.enclosing() is not None:
            outermost = outermost.enclosing()
        for section in reversed(list(self.open)):
            section.cut_short()
        if outermost is not None and outermost.outer is not None:
            attach(outermost.outer)
        attach(self.live_context())

    def uncounted(self) -> list[Record]:
        """The sections that are open, or wait for the device."""
        return [*self.open, *self._waiting]

    def whereabouts(self) -> str:
        """Where the job is now, as the end of a sentence."""
        running = list(self.open)
        if not running:
            return ""
        step = running[-1].enclosing_step
        return f" in {'/'.join(running[-1].node.path)}" + (f", step {step.number}" if step else "")

    def disown(self) -> None:
        """In a forked child: what was open at the fork is the parent's to end and to count."""
        for section in self.open:
            section.disown()
        self.open.clear()
        self.collector.stop()
