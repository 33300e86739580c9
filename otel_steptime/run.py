"""One run: wires the recorder to the summary and the export, and ends them in order."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from otel_steptime.diagnostics import OwnThread, describe, guard, warn
from otel_steptime.ending import Ending
from otel_steptime.export import otlp
from otel_steptime.export.destinations import (
    ExporterDestination,
    ProviderDestination,
    default_service_name,
)
from otel_steptime.export.folder import RunFolder
from otel_steptime.export.outbox import Batching, Destination, Outbox
from otel_steptime.export.spans import Parcel
from otel_steptime.live.progress import StepInfo
from otel_steptime.live.stall import StallWatch
from otel_steptime.pipeline import Pipeline
from otel_steptime.ranks.group import Group
from otel_steptime.report import stderr
from otel_steptime.settings import Settings
from otel_steptime.summary.model import Summary
from otel_steptime.summary.saved import totals_to_json
from otel_steptime.summary.summarize import summarize
from otel_steptime.summary.totals import Identity, Totals
from otel_steptime.timing.collector import collect_if_nearly_due
from otel_steptime.timing.cuda import CudaDevice
from otel_steptime.timing.device import Clock, Device
from otel_steptime.timing.device_timer import DeviceTimer
from otel_steptime.timing.recorder import DEVICE_WAIT_S, Recorder

_TICK_S = 1.0
_SNAPSHOT_S = 15.0
_FIRST_WRITE_S = 10.0
_EAGER_SEARCHES = 200  # steps that each look for a process group; after them, one a second does


class Engine:
    """A run's working parts. Users hold a `Run`, which has only the names that we promise."""

    def __init__(self, settings: Settings, *, alone: bool, each_second: Callable[[], None]) -> None:
        self.settings = settings
        self.notes: list[str] = []
        self._each_second = each_second
        self._next_second = 0.0
        self._eager_searches = _EAGER_SEARCHES
        batching = otlp.batching() if settings.otel_variables else Batching()
        targets = self._targets() if settings.otel_variables else []
        self.folder = RunFolder(settings.run_dir) if settings.run_dir else None
        service = describe(settings.service_name or _service_of(settings))
        self._group = Group(service, settings.run_id, alone=alone)
        self.pipeline = Pipeline(settings, self.identity, self._upkeep)
        clock = settings.clock or time.perf_counter_ns
        self.recorder = Recorder(
            clock, _device_timer(settings, clock), self.pipeline, nvtx=settings.nvtx
        )
        outboxes = self.pipeline.tracing.outboxes
        outboxes += [Outbox(each, batching) for each in self._destinations(targets)]
        self._stall = (
            StallWatch(self.recorder, settings.stall_after) if settings.stall_after else None
        )
        self._end_lock = threading.RLock()
        self._stopped = threading.Event()
        self._ender: threading.Thread | None = None
        self._ending: Ending | None = None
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

    def _targets(self) -> list[otlp.Target]:
        settings = self.settings
        if settings.endpoint is None and (settings.exporter or settings.tracer_provider):
            return []  # an argument beats the variables
        try:
            return otlp.targets(settings.endpoint)
        except otlp.ForkedGrpcError as error:
            warn(str(error))
            return []

    def _destinations(self, targets: list[otlp.Target]) -> Iterator[Destination]:
        settings = self.settings
        common = (self.recorder.epoch_ns, lambda: self.identity)
        for target in targets:
            yield ExporterDestination(target.exporter, target.name, *common)
        if settings.exporter is not None:
            yield ExporterDestination(settings.exporter, type(settings.exporter).__name__, *common)
        if settings.tracer_provider is not None:
            yield ProviderDestination(settings.tracer_provider, *common)
        if self.folder:
            yield ExporterDestination(self.folder, "the run folder", *common)

    def begin(self) -> None:
        self.recorder.collector.start()
        self._claim_folder()
        self._snapshot()
        if self.folder:
            self.folder.writer.flush(_FIRST_WRITE_S)
        if self.pipeline.tracing.outboxes or self._stall:
            OwnThread("watch", self._watch).start()
        collect_if_nearly_due()
        self.recorder.root.start_ns = self.recorder.clock()

    def _upkeep(self) -> None:
        """What has to be looked at on the job's own thread."""
        if self._eager_searches == _EAGER_SEARCHES and not self.stopped:  # before the first step
            collect_if_nearly_due()
        due = (now := time.monotonic()) >= self._next_second
        if due or self._eager_searches:
            self._eager_searches = max(0, self._eager_searches - 1)
            self._search_for_ranks()
        if due:
            self._next_second = now + 1
            self._each_second()

    def _search_for_ranks(self) -> None:
        if self._group.search():
            self.pipeline.tracing.identity = self.identity
            self._claim_folder()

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
                    stderr.print_text(text)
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
            with guard("writing the run folder"):
                with self.recorder.settled():
                    totals = self._totals()
                    text, summary = totals_to_json(totals), summarize(totals)
                self.folder.save(text, None if self.identity.rank else summary.to_dict())

    def _totals(self, *, finished: bool = False) -> Totals:
        recorder, accumulator = self.recorder, self.pipeline.accumulator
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
        if self._ending:
            return self._ending.summary
        with self.recorder.settled(wait_s=DEVICE_WAIT_S):
            return summarize(self._totals())

    def step_info(self, loop: str | None, reader: str = "user") -> StepInfo:
        with contextlib.nullcontext() if self.stopped else self.recorder.settled():
            return self.pipeline.progress.take(loop or self.pipeline.accumulator.main, reader)

    def end(self, deadline: Callable[[], float]) -> None:
        """Once only. `deadline` is infinite until SIGTERM has come."""
        with self._end_lock:
            if self.stopped:
                return
            self._stopped.set()
            self._ender = threading.current_thread()
            try:
                with guard("ending the run"):
                    self._end(deadline)
            finally:
                self._ender = None
                self.recorder.collector.stop()
                self.pipeline.tracing.stop()
                if self.folder:
                    self.folder.writer.stop()

    def _end(self, deadline: Callable[[], float]) -> None:
        recorder, pipeline = self.recorder, self.pipeline
        if deadline() < math.inf:
            self.notes.append(f"Stopped by SIGTERM{recorder.whereabouts()}.")
        self._search_for_ranks()
        self._claim_folder(now=True)
        recorder.end_open_sections()
        wait_s = min(DEVICE_WAIT_S, (deadline() - time.monotonic()) / 4)
        with recorder.settled(wait_s=max(0.0, wait_s), final=True):
            totals = self._totals(finished=True)
            self._ending = ending = Ending(
                self.settings,
                self._group,
                self.folder,
                pipeline.tracing,
                totals,
                summarize(totals),
                recorder.root.start_ns + recorder.epoch_ns,
            )
        pipeline.between_steps()
        ending.carry_out(pipeline.accumulator.ended, deadline)
        pipeline.hooks.call("end", ending.summary)

    def disown(self) -> None:
        """In a forked child, where no thread of the parent's will ever release a lock."""
        self.recorder.disown()
        self.pipeline.tracing.renew_lock()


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
