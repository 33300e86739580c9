"""Brings each batch's times from a DataLoader's workers to the step that uses the batch.

They travel with the batch, in a wrapper that unpickles as the batch itself. So no worker ever waits
for us, and the job never sees the wrapper.
"""

from __future__ import annotations

import functools
import sys
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

from otel_steptime._util import torch_state
from otel_steptime._util.device import Clock
from otel_steptime._util.diagnostics import guard, hide_our_frame, ignoring
from otel_steptime._util.random_generators import has_own_generator
from otel_steptime.record.active import active
from otel_steptime.record.batch_size import harmless_length
from otel_steptime.record.batch_timer import BatchTimer
from otel_steptime.record.batch_timing import BatchProfiler, BatchTiming, BatchTracer, LoaderInfo

T = TypeVar("T")
_GUARD = guard("timing the loader's workers")
_MAX_AHEAD = 64  # timings kept per worker
_by_id: weakref.WeakValueDictionary[int, LoaderTracker] = weakref.WeakValueDictionary()
_by_loader = functools.cache(torch_state.weak_dictionary)  # made once PyTorch is there


class LoaderTracker:
    """Matches a loader's batches with their timings.

    There is one tracker per loader, not per epoch, since persistent workers outlast an epoch.
    """

    def __init__(self, loader: Any) -> None:
        length = None
        is_stream = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
        if not hasattr(loader.dataset, "__iter__"):  # asking a stream would make PyTorch check it
            length = harmless_length(loader)
        settings = loader.num_workers, loader.persistent_workers, loader.batch_size
        self.facts = LoaderInfo(*settings, length, is_stream, has_own_generator(loader.dataset))
        self._arrived: defaultdict[int, deque[tuple[int, BatchTiming]]] = defaultdict(_queue)
        self._next_worker = 0
        self.has_lines = False  # whether a worker has sent a line profile
        self.has_profile = False
        _by_id[id(self)] = self

    @staticmethod
    def of(iterable: Any) -> LoaderTracker | None:
        """Return a DataLoader's tracker, or None if it is none or an outer layer is timing it."""
        with _GUARD, ignoring(AttributeError):  # a subclass may have skipped DataLoader's set-up
            loader = _loader_in(iterable)
            if loader is not None and not isinstance(loader.worker_init_fn, _StartWorker):
                tracker: LoaderTracker | None = _by_loader().get(loader)
                if tracker is None or tracker.facts.workers != loader.num_workers:
                    tracker = _by_loader()[loader] = LoaderTracker(loader)
                return tracker
        return None

    def begin_pass(self) -> None:
        """Drop the timings of batches that the last pass over the loader never used."""
        self._arrived.clear()
        self._next_worker = 0

    def arrive(self, batch: Any, timing: BatchTiming) -> Any:
        """Keep a batch's timing until the job fetches the batch, and return the batch."""
        self._arrived[timing.worker or 0].append((id(batch), timing))
        self.has_profile |= timing.profile is not None
        self.has_lines |= timing.lines is not None
        return batch

    def take(self, batch: object) -> BatchTiming | None:
        """Remove and return the timing of a batch that the job has fetched.

        A pinned batch is a copy and cannot be found by identity, so we go by the workers' turns.
        """
        count = max(1, self.facts.workers)
        worker = self._next_worker % count
        due = self._arrived[worker]
        if due and due[0][0] == id(batch):
            self._next_worker += 1
            return due.popleft()[1]
        waiting = {worker: queue for worker, queue in list(self._arrived.items()) if queue}
        if not waiting:
            return None
        worker = min(
            waiting, key=lambda w: (waiting[w][0][0] != id(batch), (w - self._next_worker) % count)
        )
        self._next_worker = worker + 1
        return waiting[worker].popleft()[1]


def start_pass(tracker: LoaderTracker | None, iterable: Any, start: Callable[[], T]) -> T:
    """Call `start`, which begins a pass over a loader, so that the pass's batches are timed.

    `start` is `iter()` or a wrapper's first `next()`. This is not a context manager, since a signal
    handler's exception can make one skip its exit.
    """
    recorder = active.recorder
    loader = _loader_in(iterable)
    thread = get_ident()
    before = ours = unhook = None
    profiler = recorder.batch_profiler if recorder and tracker and not tracker.has_profile else None

    def on_fetcher(fetcher: Any) -> None:
        if tracker and recorder and get_ident() == thread and fetcher.dataset is loader.dataset:
            BatchTimer(tracker.facts, None, recorder.clock, profiler=profiler).wrap(
                fetcher, tracker.arrive
            )

    try:
        if tracker and recorder:
            before = loader.worker_init_fn
            settings = vars(loader)
            tracer = None if tracker.has_lines else recorder.batch_tracer
            ours = _StartWorker(
                before, id(tracker), tracker.facts, tracer, profiler, recorder.clock
            )
            settings["worker_init_fn"] = ours
            if not loader.num_workers:
                hook, unhook = torch_state.fetcher_hook(on_fetcher)
                hook()
        return start()
    except BaseException as error:
        hide_our_frame(error)
        raise
    finally:
        if ours and settings["worker_init_fn"] is ours:  # else the job has set its own
            settings["worker_init_fn"] = before
        if unhook:
            unhook()


def _queue() -> deque[tuple[int, BatchTiming]]:
    return deque(maxlen=_MAX_AHEAD)


def _loader_in(iterable: Any) -> Any:
    """Return the DataLoader that does the work for `iterable`, or None if it is no DataLoader."""
    kind = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
    if not isinstance(iterable, kind):
        return None
    return vars(iterable).get("base_dataloader", iterable)  # Accelerate's wraps the real one


class _StartWorker:
    """Replaces `worker_init_fn` while the workers start, and sets up the timing in each."""

    def __init__(
        self,
        original: Any,
        tracker_id: int,
        info: LoaderInfo,
        tracer: BatchTracer | None,
        profiler: BatchProfiler | None,
        clock: Clock = time.perf_counter_ns,
    ) -> None:
        self._tracer = tracer
        self._profiler = profiler
        self._info = info
        self._original = original
        self._tracker_id = tracker_id
        self._clock = clock

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (
            self._original,
            self._tracker_id,
            self._info,
            self._tracer,
            self._profiler,
        )

    def __call__(self, worker: int) -> None:
        if self._original is not None:
            self._original(worker)
        with _GUARD:
            timer = BatchTimer(self._info, worker, self._clock, self._tracer, self._profiler)
            active.enter_loader_worker(timer)
            dataset = sys.modules["torch.utils.data"].get_worker_info().dataset

            def on_fetcher(fetcher: Any) -> None:
                if fetcher.dataset is dataset:  # else it is a loader that the dataset reads itself
                    timer.wrap(fetcher, self._envelope)

            hook, _ = torch_state.fetcher_hook(on_fetcher)
            hook()

    def _envelope(self, batch: Any, timing: BatchTiming) -> _Envelope:
        return _Envelope(self._tracker_id, batch, timing)


class _Envelope:
    """Carries a batch and its timing out of a worker, and unpickles as the batch alone."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_envelope, self._contents


def _open_envelope(tracker_id: int, batch: Any, timing: BatchTiming) -> Any:
    tracker = _by_id.get(tracker_id)
    return batch if tracker is None else tracker.arrive(batch, timing)
