"""The least that any timer whose block is OpenTelemetry's current span must do."""

import time

from opentelemetry.context import Context, attach, get_current
from opentelemetry.trace import INVALID_SPAN, set_span_in_context

(SPAN_KEY,) = set_span_in_context(INVALID_SPAN, Context())


class Bare:
    """Becomes current and reads the clock. It has no parent, counts nothing and sends nothing."""

    __slots__ = ("end", "name", "outer", "start")

    def __init__(self, name):
        self.name = name

    def __enter__(self):
        self.outer = get_current()
        attach(Context({**self.outer, SPAN_KEY: self}))
        self.start = time.perf_counter_ns()

    def __exit__(self, kind, error, traceback):
        self.end = time.perf_counter_ns()
        attach(self.outer)
