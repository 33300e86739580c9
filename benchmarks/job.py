"""What the timer costs a whole job: its pace, its memory and its start."""

import gc
import resource
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext

RECEIVER = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200), self.send_header("Content-Length", "0"), self.end_headers()
    def log_message(self, *_): pass
server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""
STEPS, WORK_S = 2000, 0.002


def pace(contender, endpoint):
    """CPU time beyond the work's own, over the work's. Each section spins for 2 ms."""
    import torch  # noqa: F401
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    import otel_steptime as st

    step = section = lambda name: nullcontext()
    finish = int
    if contender == "ours":
        st.setup(endpoint=endpoint, print_summary=False)
        step, section, finish = st.step, st.section, st.shutdown
    elif contender == "SDK":
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint}/v1/traces")))
        step = section = provider.get_tracer("bench").start_as_current_span
        finish = provider.shutdown
    gc.collect()  # the full collection that the imports have made due is not a cost of a step
    worked, began = 0.0, time.process_time()
    for _ in range(STEPS):
        with step("train"):
            for name in "abcde":
                with section(name):
                    start, until = time.thread_time(), time.perf_counter() + WORK_S
                    while time.perf_counter() < until:
                        pass
                    worked += time.thread_time() - start
    finish()
    return (time.process_time() - began) / worked - 1


def memory(endpoint):
    """Peak growth in MB from 100,000 to 1,000,000 steps of 10 ms on a fake clock."""
    import otel_steptime as st
    from otel_steptime.testing import FakeClock

    clock = FakeClock()
    st.setup(endpoint=endpoint or None, clock=clock, print_summary=False, exit_timeout=0)
    for number in st.steps(range(1_000_000), samples=32):
        with st.section("forward"):
            clock.advance(0.01 + number % 97 * 1e-5)
        if number == 100_000:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def in_child(*arguments):
    done = subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True)
    return float(done.stdout)


def main():
    with subprocess.Popen([sys.executable, "-c", RECEIVER], stdout=subprocess.PIPE) as receiver:
        endpoint = f"http://127.0.0.1:{int(receiver.stdout.readline())}"
        try:
            costs = {n: in_child(__file__, "pace", n, endpoint) for n in ("none", "ours", "SDK")}
        finally:
            receiver.terminate()
    for name in ("ours", "SDK"):
        print(f"10 ms steps of five sections, {name}: {costs[name] - costs['none']:+.2%}")
    for name, target in (("no export", ""), ("collector dead", endpoint)):
        print(f"memory growth, {name}: {in_child(__file__, 'memory', target):.1f} MB")
    timed = "import time; t = time.process_time(); {}; print(time.process_time() - t)"
    for line in (
        "import otel_steptime",
        "from otel_steptime import section",
        "import opentelemetry.sdk.trace",
    ):
        seconds = statistics.median(in_child("-c", timed.format(line)) for _ in range(9))
        print(f"{line}: {seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    if sys.argv[1:]:
        print({"pace": pace, "memory": memory}[sys.argv[1]](*sys.argv[2:]))
    else:
        main()
