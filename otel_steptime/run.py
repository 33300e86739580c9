"""One run: wires the recorder to the summary and the export, and ends them in order."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from otel_steptime.diagnostics import OwnThread, describe, guard, warn
from otel_steptime.export import otlp
from otel_steptime.export.destinations import (
    ExporterDestination,
    ProviderDestination,
    default_service_name,
)
from otel_steptime.export.folder import RunFolder
from otel_steptime.export.outbox import Destination, Outbox
from otel_steptime.export.spans import Parcel
from otel_steptime.live.progress import StepInfo
from otel_steptime.live.stall import StallWatch
from otel_steptime.pipeline import Pipeline
from otel_steptime.ranks.group import Group
from otel_steptime.report import tables
from otel_steptime.settings import Settings
from otel_steptime.summary.merge import Merger
from otel_steptime.summary.model import Summary
from otel_steptime.summary.saved import totals_from_json, totals_to_json
from otel_steptime.summary.summarize import summarize
from otel_steptime.summary.totals import Identity, Totals
from otel_steptime.timing.cuda import CudaDevice
from otel_steptime.timing.device import Clock, Device
from otel_steptime.timing.device_timer import DeviceTimer
from otel_steptime.timing.recorder import DEVICE_WAIT_S, Recorder

if TYPE_CHECKING:
    from otel_steptime.report.text import Style

_TICK_S = 1.0
_SNAPSHOT_S = 15.0
_RANKS_WAIT_S = 5.0
_LINK_MARGIN_US = 60_000_000


class Engine:
    """A run's working parts. Users hold a `Run`, which has only the names that we promise."""

    def __init__(self, settings: Settings, *, alone: bool, each_second: Callable[[], None]) -> None:
        self.settings = settings
        self.notes: list[str] = []
        self._each_second = each_second
        self._next_second = 0.0
        batching = otlp.batching()
        target = self._target()
        self.folder = RunFolder(settings.run_dir) if settings.run_dir else None
        service = describe(settings.service_name or _service_of(settings))
        self._group = Group(service, settings.run_id, alone=alone)
        self.pipeline = Pipeline(settings, self.identity, self._between_steps)
        clock = settings.clock or time.perf_counter_ns
        self.recorder = Recorder(
            clock, _device_timer(settings, clock), self.pipeline, nvtx=settings.nvtx
        )
        outboxes = self.pipeline.tracing.outboxes
        outboxes += [Outbox(each, batching) for each in self._destinations(target)]
        self._stall = (
            StallWatch(self.recorder, settings.stall_after) if settings.stall_after else None
        )
        self._ending = threading.RLock()
        self._stopped = threading.Event()
        self._ender: threading.Thread | None = None
        self._final: Summary | None = None
        self._began = time.monotonic()

    @property
    def identity(self) -> Identity:
        return self._group.identity

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    @property
    def ending_here(self) -> bool:
        return self._ender is threading.current_thread()

    def _target(self) -> otlp.Target | None:
        settings = self.settings
        if settings.endpoint is None and (settings.exporter or settings.tracer_provider):
            return None  # an argument beats the variables
        try:
            return otlp.target(settings.endpoint)
        except otlp.ForkedGrpcError as error:
            warn(str(error))
            return None

    def _destinations(self, target: otlp.Target | None) -> Iterator[Destination]:
        settings = self.settings
        common = (self.recorder.epoch_ns, lambda: self.identity)
        if target:
            yield ExporterDestination(target.exporter, target.name, *common)
        if settings.exporter is not None:
            yield ExporterDestination(settings.exporter, type(settings.exporter).__name__, *common)
        if settings.tracer_provider is not None:
            yield ProviderDestination(settings.tracer_provider, *common)
        if self.folder:
            yield ExporterDestination(self.folder, "the run folder", *common)

    def begin(self) -> None:
        self.recorder.watch_collector(True)
        self._claim_folder()
        self._snapshot()
        if self.pipeline.tracing.outboxes or self._stall:
            OwnThread("watch", self._watch).start()
        self.recorder.root.start_ns = self.recorder.clock()

    def _between_steps(self) -> None:
        pipeline = self.pipeline
        if self._group.searching and self._group.search():
            pipeline.tracing.identity = self.identity
            self._claim_folder()
        if pipeline.hooks.hooks:
            pipeline.hooks.deliver()
        if pipeline.progress.lines:
            self._print_progress()
        if (now := time.monotonic()) >= self._next_second:
            self._next_second = now + 1
            self._each_second()

    def _print_progress(self) -> None:
        lines = self.pipeline.progress.lines
        with contextlib.suppress(IndexError):
            while line := lines.popleft():
                if self.identity.rank == 0:
                    _print(tables.printable(line))

    def _claim_folder(self, *, now: bool = False) -> None:
        if self.folder and (now or self._group.id_is_final):
            with guard("writing the run folder"):
                self.folder.claim(self.identity)

    def _watch(self) -> None:
        """What must go on while the job's own thread is busy, or stuck."""
        tick_s = min(_TICK_S, (self.settings.stall_after or math.inf) / 4)
        saved = self._began
        while not self._stopped.wait(tick_s):
            with guard("the background watch"):
                self.recorder.drain()
                for text, span in self._stall.check() if self._stall else ():
                    _print(text)
                    with self.recorder.settled():
                        self.pipeline.tracing.send(Parcel([span], span, 0, counted=False))
                # Often at first, for a job that is killed young.
                now = time.monotonic()
                if now - saved >= min(_SNAPSHOT_S, saved - self._began):
                    saved = now
                    self._claim_folder(now=now - self._began > _SNAPSHOT_S)
                    self._snapshot()

    def _snapshot(self) -> None:
        if self.folder and self.folder.path:
            with guard("writing the run folder"), self.recorder.settled():
                totals = self._totals()
                text = totals_to_json(totals)
                summary = summarize(totals).to_dict() if self.identity.rank == 0 else None
                if not self.stopped:  # under the lock, so that it cannot follow the last
                    self.folder.save(text, summary)

    def _totals(self, *, finished: bool = False) -> Totals:
        recorder, accumulator = self.recorder, self.pipeline.processor.accumulator
        totals = accumulator.totals(recorder.root, recorder.clock(), recorder.uncounted())
        totals.identity = self.identity
        totals.timing = recorder.device_timer.mode if recorder.device_timer else "host"
        totals.export = self.pipeline.tracing.export(accumulator.ended)
        totals.data_parallel_size = self.settings.data_parallel_size
        totals.finished = finished
        totals.notes = list(self.notes)
        if self.settings.timing in ("events", "sync") and totals.timing == "host":
            totals.notes.append(
                f"timing={self.settings.timing!r} was asked for, but no section ran while the "
                "job used the CUDA device: these are the host's times."
            )
        return totals

    def summary(self) -> Summary:
        if self._final:
            return self._final
        with self.recorder.settled(wait_s=DEVICE_WAIT_S):
            return self._final or summarize(self._totals())

    def step_info(self, loop: str | None, reader: str = "user") -> StepInfo:
        with contextlib.nullcontext() if self.stopped else self.recorder.settled():
            return self.pipeline.progress.take(
                loop or self.pipeline.processor.accumulator.main, reader
            )

    def end(self, deadline: float = math.inf, *, signalled: bool = False) -> None:
        """The summary comes before the flush, which is what may fail. Once only."""
        with self._ending:
            if self.stopped:
                return
            self._stopped.set()
            self._ender = threading.current_thread()
            try:
                with guard("ending the run"):
                    totals = self._end_sections(deadline, signalled)
                    self._report(totals, deadline)
            finally:
                self._ender = None
                self.recorder.watch_collector(False)
                for outbox in self.pipeline.tracing.outboxes:
                    outbox.begin_closing()

    def _end_sections(self, deadline: float, signalled: bool) -> Totals:
        recorder = self.recorder
        if signalled:
            self.notes.append(f"Stopped by SIGTERM{recorder.whereabouts()}.")
        self._between_steps()
        self._claim_folder(now=True)
        recorder.end_open_sections()
        wait_s = min(DEVICE_WAIT_S, (deadline - time.monotonic()) / 4)
        with recorder.settled(wait_s=max(0.0, wait_s), final=True):
            totals = self._totals(finished=True)
            self._final = summarize(totals)
        self._between_steps()
        return totals

    def _report(self, totals: Totals, deadline: float) -> None:
        assert self._final is not None
        printing = self.settings.print_summary and self.identity.rank == 0
        others = Merger()
        if self.identity.world_size > 1 and self.identity.rank == 0:
            self._final = self._merge(others, totals, deadline)
        elif self.identity.rank:  # at once, and again below once its spans' fate is known
            self._group.post(totals_to_json(totals), last=False)
        if printing:
            with guard("printing the summary"):
                self._print_summary(self._final)
        self._save(totals, done=False)

        outboxes = self.pipeline.tracing.outboxes
        for outbox in outboxes:
            outbox.begin_closing()
        for outbox in outboxes:
            outbox.close(self.settings.exit_timeout, deadline)
        before = totals.export
        totals.export = self.pipeline.tracing.export(self.pipeline.processor.accumulator.ended)
        assert before is not None and self._final.export is not None
        export = self._final.export.plus(before, -1).plus(totals.export)
        self._final = dataclasses.replace(self._final, export=export)
        if self.identity.rank:
            self._group.post(totals_to_json(totals), last=True)
        self._save(totals, done=True)
        if printing and self._final.sections:
            self._print_last_lines(self._final)
        self.pipeline.hooks.call("end", self._final)

    def _merge(self, merger: Merger, own: Totals, deadline: float) -> Summary:
        now = time.monotonic()
        until = now + min(_RANKS_WAIT_S, (deadline - now) / 2)
        merger.add(own)
        for text in self._group.collect(until, self.folder.path if self.folder else None):
            with guard("reading a rank's totals"):
                merger.add(totals_from_json(text))
        return merger.summary()

    def _save(self, totals: Totals, *, done: bool) -> None:
        if self.folder and self._final:
            with guard("writing the run folder"):
                summary = self._final.to_dict() if self.identity.rank == 0 else None
                self.folder.save(totals_to_json(totals), summary, done=done)

    def _print_summary(self, summary: Summary) -> None:
        if not summary.sections:
            _print(tables.nothing_recorded(summary))
            return
        from otel_steptime.report import text

        with contextlib.suppress(Exception):
            sys.stdout.flush()  # so that the job's last lines come first in a shared log
        _print("\n" + text.render(summary, _style(), traces=False) + "\n")

    def _print_last_lines(self, summary: Summary) -> None:
        lines = []
        if self.folder and self.folder.path:
            lines.append(f"Run folder: {self.folder.path}")
        if self.settings.ui_url and summary.export and summary.export.sent:
            began_us = (self.recorder.root.start_ns + self.recorder.epoch_ns) // 1000
            ended_us = began_us + int(summary.run.wall_s * 1e6)
            window = (began_us - _LINK_MARGIN_US, ended_us + _LINK_MARGIN_US)
            lines += tables.jaeger_links(summary, self.settings.ui_url, *window)
        lines.append(tables.traces_line(summary) or "")
        _print("\n".join(map(tables.printable, lines)))


def _style() -> Style:
    from otel_steptime.report.text import Style

    try:
        return Style.of(sys.stderr)
    except (ValueError, AttributeError):  # closed, or None
        return Style()


def _print(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # nowhere left to say so
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def _service_of(settings: Settings) -> object:
    resource = getattr(settings.tracer_provider, "resource", None)
    return resource.attributes.get("service.name") if resource else default_service_name()


def _device_timer(settings: Settings, clock: Clock) -> DeviceTimer | None:
    device = settings.device
    if settings.timing == "host" or isinstance(device, str):
        return None
    if not isinstance(device, Device):
        device = CudaDevice(device)
    return DeviceTimer(device, clock, sync=settings.timing == "sync")
