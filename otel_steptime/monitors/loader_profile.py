"""Profiles one batch of each loader by library function, in whichever process makes it."""

from __future__ import annotations

import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from otel_steptime._util import torch_state
from otel_steptime._util.commit import own_script
from otel_steptime._util.diagnostics import describe, hide_our_frame
from otel_steptime._util.source_lines import only_line_with
from otel_steptime._util.user_code import is_own
from otel_steptime.aggregate.batch import SpanBatch
from otel_steptime.aggregate.monitor import Monitor, RunContext
from otel_steptime.aggregate.totals import Finding, Totals
from otel_steptime.record.batch_timing import BatchProfile
from otel_steptime.report.loader_work import LOADER_PROFILE
from otel_steptime.report.rules import MIN_STEPS, saved_in_each_step

_MAX_EVENTS = 60_000  # calls and returns, after which the profile of the rest would be the same
_EVENT_NS = 300  # of each event's time, this much is the profiler's own
_MAX_NAMES, _KEPT = 6, 12
_LEAST_DOUBLES = 4096  # numbers in one array
_LEAST_WAIT = 0.15  # of a step
_DOUBLE_PRECISION = ("float64", "complex128")
_ONLY_PASSES_ON = re.compile(
    r"otel_steptime|torch\.utils\.data\.(_utils\.fetch|dataset)"
    r"|torch\.nn\.modules\.module|.*\.Compose\."
)


class _CallProfiler:
    """Charges the time between two events to the library calls that the user's code has running."""

    def __init__(self) -> None:
        self.times = Counter[tuple[str, ...]]()
        self.doubles = Counter[str]()  # by function of the user's: the float64 numbers it returned
        self.events = 0
        self._stack: list[tuple[str, ...]] = [()]
        self._since_ns = time.perf_counter_ns()

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        names = self._stack[-1]
        self.times[names] += max(0, time.perf_counter_ns() - self._since_ns - _EVENT_NS)
        self.events += 1
        if self.events > _MAX_EVENTS:
            sys.setprofile(None)
        elif event == "c_call":
            module = getattr(argument, "__module__", None) or ""
            self._enter(f"{module}.{getattr(argument, '__qualname__', '')}".lstrip("."))
        elif event == "call" and is_own(frame.f_code.co_filename):
            self._stack.append(())
        elif event == "call":
            self._enter(f"{frame.f_globals.get('__name__')}.{_name_of(frame)}")
        elif len(self._stack) > 1:
            self._stack.pop()
            if event == "return" and not names and is_own(frame.f_code.co_filename):
                self.doubles[_name_of(frame)] += _doubles_in(argument)
        self._since_ns = time.perf_counter_ns()

    def _enter(self, name: str) -> None:
        """Keep the outermost calls and the innermost one."""
        names = self._stack[-1]
        is_left_out = _ONLY_PASSES_ON.match(name)
        name = name.replace("_VariableFunctionsClass.", "")
        self._stack.append(names if is_left_out else (*names[: _MAX_NAMES - 1], name))


def profile_batch(fetch: Callable[[], Any], indices: object) -> tuple[Any, BatchProfile | None]:
    if sys.getprofile() or sys.gettrace() or torch_state.profiling():
        return fetch(), None
    profiler = _CallProfiler()
    try:
        sys.setprofile(profiler.on_event)
        batch = fetch()
    except BaseException as error:
        hide_our_frame(error)
        raise
    finally:
        if sys.getprofile() == profiler.on_event:
            sys.setprofile(None)
    whole_ns = max(1, profiler.times.total())
    slowest = profiler.times.most_common(_KEPT)
    calls = {describe(" ".join(names)): ns / whole_ns for names, ns in slowest if names}
    functions = [name for name, count in profiler.doubles.items() if count]
    is_needless = functions and not _doubles_in(batch)
    has_tensors = type(indices) is list and indices and torch_state.is_tensor(indices[0])
    is_whole = profiler.events <= _MAX_EVENTS
    bounds_ns = (whole_ns, whole_ns + profiler.events * _EVENT_NS) if is_whole else None
    doubles_in = functions[0] if is_needless else None
    return batch, BatchProfile(calls, bounds_ns, doubles_in, bool(has_tensors))


def _name_of(frame: FrameType) -> str:
    return getattr(frame.f_code, "co_qualname", frame.f_code.co_name)


def _doubles_in(value: Any) -> int:
    """Count the float64 numbers in a large array, or in the first few parts of a sample."""
    if type(value) in (tuple, list, dict):
        parts = value.values() if type(value) is dict else value[:8]
        return sum(_doubles_in(each) for each in parts if type(each) not in (tuple, list, dict))
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    if not (is_array or torch_state.is_plain_tensor(value)):
        return 0
    count: int = value.size if is_array else value.numel()
    return count if count >= _LEAST_DOUBLES and str(value.dtype).endswith(_DOUBLE_PRECISION) else 0


class LoaderProfileMonitor(Monitor):
    name = LOADER_PROFILE

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._profiles: dict[str, BatchProfile] = {}  # by loop

    @classmethod
    def is_enabled(cls, run: RunContext) -> bool:
        return run.settings.detail != "off" and run.recorder.real_clock

    def start(self) -> None:
        self.run.recorder.batch_profiler = profile_batch

    def on_batch(self, batch: SpanBatch) -> None:
        for steps in batch.steps:
            if steps.loop not in self._profiles:
                timings = (timing for work in steps.work for timing in work.batches)
                if profile := next((each.profile for each in timings if each.profile), None):
                    self._profiles[steps.loop] = profile

    def figures(self) -> dict[str, BatchProfile] | None:
        return self._profiles or None

    def findings(self, totals: Totals) -> Iterator[Finding]:
        for loop in totals.loops:
            profile = self._profiles.get(loop.name)
            if not (profile and profile.indices_are_tensors and loop.step.count >= MIN_STEPS):
                continue
            if (share := loop.data.total / max(1, loop.step.total)) >= _LEAST_WAIT:
                line = only_line_with(r"class \w+\(.*Sampler\b", {own_script() or ""})
                yield Finding.of(
                    "mistake",
                    "The sampler yields its indices as tensors, and not as ints.",
                    f"That slows down every lookup, and {loop.name} waits for data {share:.0%} "
                    "of the time.",
                    "Call `.tolist()` on the indices before you hand them out.",
                    loop=loop.name,
                    saves_share=saved_in_each_step(share * loop.step.mean / 2, loop, totals),
                    facts={
                        "cause": "tensor_indices",
                        **({"file": line[0], "line": line[1]} if line else {}),
                    },
                )
