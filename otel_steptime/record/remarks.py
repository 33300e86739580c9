"""While steps are inferred, no step object runs. What is meant for one goes on the tape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanContext

from otel_steptime.record.context import SPAN_KEY, get_context, set_context
from otel_steptime.record.recorder import Recorder
from otel_steptime.record.section import Section
from otel_steptime.record.span import LazySpan
from otel_steptime.record.tape import Fact, Kind
from otel_steptime.torch_state import compiling


class Remark(Section):
    """No section, but a place on the tape for a fact, or for notes on the step around it."""

    hidden = True
    reads_after = True

    def __init__(self, fact: Fact | None = None) -> None:
        super().__init__("remark")
        self.plain, self.fact = False, fact

    def post(self) -> None:
        self.__enter__().finish()


def stop_inferring(recorder: Recorder) -> None:
    if recorder.inferring is not None:
        recorder.inferring = None
        Remark(Fact(Kind.END)).post()
        set_context(recorder.live_context())


def _as_remark(method: Callable[..., None]) -> Callable[..., None]:
    def call(self: InferredStepSpan, *args: Any, **kwargs: Any) -> None:
        if self.is_recording():
            with Remark() as remark:
                method(remark, *args, **kwargs)

    return call


class InferredStepSpan(LazySpan):
    """OpenTelemetry's current span between phases: it stands for whichever step is running."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__("step")
        self._recorder = recorder
        self.outer = get_context()
        set_context(Context({**self.outer, SPAN_KEY: self}))

    def is_recording(self) -> bool:
        return not compiling() and self._recorder.inferring is not None

    def get_span_context(self) -> SpanContext:
        return self._recorder.span_context(None) if self.is_recording() else INVALID_SPAN_CONTEXT

    def end(self, end_time: int | None = None) -> None:
        pass

    set_attributes = _as_remark(LazySpan.set_attributes)
    add_event = _as_remark(LazySpan.add_event)
    add_link = _as_remark(LazySpan.add_link)
    update_name = _as_remark(LazySpan.update_name)
    set_status = _as_remark(LazySpan.set_status)
