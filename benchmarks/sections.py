"""The cost of one empty section, ours beside the peers'.

Each figure is whole-process CPU time, so background threads count, from the first section to the
end of shutdown. Contenders take turns in one process, and the lowest round of each is reported.
"""

import contextlib
import gc
import os
import time

import torch
from bare import Bare
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import otel_steptime as st

ROUNDS = 40
CONTENDERS = {}


def contender(name, count=20_000):
    """A generator: set-up, `yield`, then the part that is timed."""
    return lambda function: CONTENDERS.setdefault(name, (function, count))


class Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


@contender("two clock reads")
def floor(count):
    yield
    for _ in range(count):
        time.perf_counter_ns()
        time.perf_counter_ns()


@contender("empty with")
def empty(count):
    yield
    for _ in range(count):
        with contextlib.nullcontext():
            pass


@contender("a bare current span")
def bare(count):
    yield
    for _ in range(count):
        with Bare("a"):
            pass


def ours(count, outer=contextlib.nullcontext, **settings):
    st.setup(print_summary=False, **settings)
    yield
    with outer():
        for _ in range(count):
            with st.section("a"):
                pass
    st.shutdown()


@contender("ours, host")
def host(count):
    return ours(count, timing="host")


@contender("ours, host, in a section")
def nested(count):
    return ours(count, lambda: st.section("all"), timing="host")


@contender("ours, auto on a CPU")
def auto(count):
    return ours(count)


@contender("ours, disabled")
def disabled(count):
    os.environ["STEPTIME_DISABLED"] = "1"
    yield from ours(count)
    del os.environ["STEPTIME_DISABLED"]


@contender("ours, a step with its fetch", 2000)
def steps(count):
    st.setup(print_summary=False, timing="host")
    yield
    for _ in st.steps(range(count), samples=1):
        pass
    st.shutdown()


@contender("SDK span", 2000)
def sdk(count):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(Discard(), max_queue_size=count))
    tracer = provider.get_tracer("bench")
    yield
    for _ in range(count):
        with tracer.start_as_current_span("a"):
            pass
    provider.shutdown()


@contender("codetiming")
def codetiming(count):
    from codetiming import Timer

    Timer.timers.clear()
    yield
    for _ in range(count):
        with Timer("a", logger=None):
            pass


@contender("Lightning SimpleProfiler")
def lightning(count):
    from lightning.pytorch.profilers import SimpleProfiler

    profiler = SimpleProfiler()
    yield
    for _ in range(count):
        with profiler.profile("a"):
            pass


@contender("TorchTNT Timer")
def torchtnt(count):
    from torchtnt.utils.timer import Timer

    timer = Timer(cuda_sync=False)
    yield
    for _ in range(count):
        with timer.time("a"):
            pass


@contender("TraceML region", 6000)
def traceml(count):
    import traceml_ai
    from traceml_ai.utils.timing import timed_region

    yield
    model = torch.nn.Identity()
    for _ in range(count // 1000):
        with traceml_ai.trace_step(model):  # outside a step it records nothing
            for _ in range(1000):
                with timed_region("a", record_gpu_events=False):
                    pass


def main():
    best = dict.fromkeys(CONTENDERS, float("inf"))
    for _ in range(ROUNDS):
        for name, (function, count) in CONTENDERS.items():
            run = function(count)
            next(run)
            gc.freeze()  # or a full collection of torch's objects lands on whoever is next
            began = time.process_time()
            next(run, None)
            best[name] = min(best[name], (time.process_time() - began) / count * 1e6)
    gc.unfreeze()
    for name, cost in best.items():
        print(f"{name:30}{cost:8.2f} us")
    cost = max(best["ours, host"], best["ours, host, in a section"])
    print(f"SDK span / ours        {best['SDK span'] / cost:5.1f}  (target: 12 or more)")
    print(f"ours / TraceML         {cost / best['TraceML region']:5.2f}  (0.5 or less)")
    print(f"ours / SimpleProfiler  {cost / best['Lightning SimpleProfiler']:5.2f}  (2 or less)")
    print(f"disabled / empty with  {best['ours, disabled'] / best['empty with']:5.2f}  (2 or less)")


if __name__ == "__main__":
    main()
