"""What the timer costs a whole job: its pace, its memory, its start and its exit."""

import gc
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import released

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
STEPS, SETTLED, WORK_S, ROUNDS = 2100, 600, 0.002, 3


def pace(contender, endpoint):
    """CPU time beyond the work's own, over the work's: in all, and once the export has settled."""
    import torch
    from bare import Bare
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    import otel_steptime as st

    step = section = lambda name: nullcontext()
    finish = int
    if contender.endswith("events"):
        torch.empty(1, device="cuda")
    if contender.startswith(("ours", "released")):
        st.setup(endpoint=endpoint, print_summary=False)
        step, section, finish = st.step, st.section, st.shutdown
    elif contender == "bare":
        step = section = Bare
    elif contender == "SDK":
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint}/v1/traces")))
        step = section = provider.get_tracer("bench").start_as_current_span
        finish = provider.shutdown
    gc.collect()  # the full collection that the imports have made due is not a cost of a step
    worked, began = 0.0, time.process_time()
    for number in range(STEPS):
        if number == SETTLED:
            worked_early, settled = worked, time.process_time()
        with step("train"):
            for name in "abcde":
                with section(name):
                    start, until = time.thread_time(), time.perf_counter() + WORK_S
                    while time.perf_counter() < until:
                        pass
                    worked += time.thread_time() - start
    later = (time.process_time() - settled) / (worked - worked_early) - 1
    finish()
    timing = st.summary().to_dict()["run"]["timing"]
    assert (timing == "events") == contender.endswith("events")
    return (time.process_time() - began) / worked - 1, later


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


def in_child(*arguments, env=None):
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=env))


def exit_seconds(kind, answer):
    """From a short job's last line to the end of its process."""
    code = "import otel_steptime as st\nfor _ in st.steps(range(50)): pass\nprint(flush=True)"
    with kind() as receiver:
        receiver.answer = answer
        if answer == "refuse":
            receiver.stop()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            [sys.executable, "-c", code], env=os.environ | receiver.env, **pipes
        ) as job:
            job.stdout.readline()
            began = time.perf_counter()
        return time.perf_counter() - began


def show_exits():
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support.receivers import GrpcReceiver, HttpReceiver

    for kind in (HttpReceiver, GrpcReceiver):
        answers = (200, "refuse", "hang", "trickle", 503)
        times = ", ".join(f"{answer} {exit_seconds(kind, answer):.2f} s" for answer in answers)
        print(f"exit, {kind.__name__}: {times}")


def show_paces(endpoint):
    names = ["none", "bare", "SDK", "released", "ours"]
    if in_child("-c", "import torch; print(int(torch.cuda.is_available()))"):
        names += ["released, events", "ours, events"]
    else:
        print("events mode: not measured, since there is no CUDA device")
    with released.environment() as old:
        rounds = [
            {
                name: in_child(__file__, "pace", name, endpoint, env=old if "rel" in name else None)
                for name in names
            }
            for _ in range(ROUNDS)
        ]
    for index, part in enumerate(("whole run", f"after step {SETTLED}")):
        medians = {}
        for name in names[1:]:
            costs = sorted(each[name][index] - each["none"][index] for each in rounds)
            medians[name] = statistics.median(costs)
            print(f"10 ms steps of five sections, {name}, {part}:", *(f"{c:+.2%}" for c in costs))
        for pair in (("ours", "SDK"), ("ours", "released"), ("ours, events", "released, events")):
            if pair[0] in medians:
                print(f"  {pair[0]} / {pair[1]}: {medians[pair[0]] / medians[pair[1]]:.2f}")


def main():
    with subprocess.Popen([sys.executable, "-c", RECEIVER], stdout=subprocess.PIPE) as receiver:
        endpoint = f"http://127.0.0.1:{int(receiver.stdout.readline())}"
        try:
            show_paces(endpoint)
        finally:
            receiver.terminate()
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
    show_exits()


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps({"pace": pace, "memory": memory}[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
