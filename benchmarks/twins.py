"""The CPU time that a timer adds to a whole job, to about half a percent.

Two runs of one script can differ by 4% on a shared machine, and one process can be steadily slower
than another. So each pair is forked from one parent, which gives both the same layout in memory.
They run side by side and swap cores every 20 ms, which gives both the same drift. The result is the
median of several pairs. Turns would not do: what a timer does once a second would count twice.

    python benchmarks/twins.py [--pairs N] [--timer ours|traceml|none] script.py [arguments]

The count covers all threads, from the job's first batch or model call to the script's last line.

Two jobs cannot share a GPU evenly. So with `--in-turn` they run one after the other, and we compare
their wall time.
"""

import argparse
import json
import os
import runpy
import socketserver
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer imports it, which takes seconds
from race import spread

SWAP_S = 0.02


def start_ours(folder):
    """What `steptime run` does once PyTorch has been imported."""
    os.environ.update(STEPTIME_RUN_DIR=folder, STEPTIME_PRINT_SUMMARY="false")
    from otel_steptime.cli import in_job
    from otel_steptime.settings import RUN_DEFAULTS

    for name, value in RUN_DEFAULTS.items():
        os.environ.setdefault(f"STEPTIME_{name.upper()}", value)
    in_job.start()


def start_traceml(port):
    """It needs each step marked, so a step here runs from one update to the next."""
    import traceml_ai

    traceml_ai.init(
        aggregator_host="127.0.0.1", aggregator_port=port, on_missing_aggregator="raise"
    )
    steps = []

    def next_step(*_):
        if steps:
            steps.pop().__exit__(None, None, None)
        steps.append(traceml_ai.trace_step(models[0]))
        steps[0].__enter__()

    def note_model(module, _):
        models.append(module)
        first_call.remove()

    models, first_call = [], torch.nn.modules.module.register_module_forward_pre_hook(note_model)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(next_step)


def note_the_start(began):
    """Before the timer's own hooks, so that all it does at the first batch counts."""

    def note(*_):
        began.append((time.process_time(), time.perf_counter()))
        hook.remove()

    def iterate(loader):
        note()
        return inner(loader)

    hook = torch.nn.modules.module.register_module_forward_pre_hook(note)
    torch.nn.modules.module._global_forward_pre_hooks.move_to_end(hook.id, last=False)
    inner = torch.utils.data.DataLoader.__iter__
    torch.utils.data.DataLoader.__iter__ = iterate


def enter_own_folder(folder):
    """Twins must not write the same files. Each gets a folder with links to those that exist."""
    folder.mkdir()
    for entry in Path.cwd().iterdir():
        (folder / entry.name).symlink_to(entry)
    os.chdir(folder)


def run_job(script, timer, port, result):
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        torch.manual_seed(0)
        enter_own_folder(Path(folder, "job"))
        if timer == "ours":
            start_ours(os.path.join(folder, "run"))
        elif timer == "traceml":
            os.environ["TRACEML_LOGS_DIR"] = folder
            start_traceml(port)
        note_the_start(began := [])
        sys.argv, sys.path[0] = script, str(Path(script[0]).parent)
        runpy.run_path(script[0], run_name="__main__")
        figures = {"cpu_s": time.process_time() - began[0][0]}
        figures["wall_s"] = time.perf_counter() - began[0][1]
        if timer == "ours":
            run = sys.modules["otel_steptime"].summary().run
            figures["reported_s"] = run.overhead_share * run.wall_s
        result.write_text(json.dumps(figures))


def run_pair(script, timer, port, in_turn):
    """The figures of the job with no timer, and of its twin with one."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryDirectory() as folder:
        results, running = [Path(folder, name) for name in ("plain", "timed")], []
        for each, result in zip(("none", timer), results, strict=True):
            if not (pid := os.fork()):
                try:
                    run_job(script, each, port, result)
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                os._exit(0)
            if in_turn:
                os.waitpid(pid, 0)
            else:
                running.append(pid)
        while running := [pid for pid in running if not os.waitpid(pid, os.WNOHANG)[0]]:
            cores.reverse()
            for pid, core in zip(running, cores, strict=False):
                os.sched_setaffinity(pid, {core})
            time.sleep(SWAP_S)
        return [json.loads(result.read_text()) for result in results]


class Discard(socketserver.StreamRequestHandler):
    """Stands in for TraceML's aggregator, whose own cost is not counted."""

    def handle(self):
        while self.rfile.read(1 << 16):
            pass


def measure(label, script, timer, pairs, in_turn):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Discard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_address[1]
        results = [run_pair(script, timer, port, in_turn) for _ in range(pairs)]
        server.shutdown()
    key, kind = ("wall_s", "wall") if in_turn else ("cpu_s", "CPU")
    added = spread([timed[key] / plain[key] - 1 for plain, timed in results])
    length_s = statistics.median(plain["wall_s"] for plain, _ in results)
    line = f"{label}, {length_s:.0f} s, timed by {timer}: {added} {kind} time"
    if timer == "ours":
        reported = [timed["reported_s"] / plain[key] for plain, timed in results]
        line += f"; the report says {statistics.median(reported):.1%}"
    print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--timer", choices=("ours", "traceml", "none"), default="ours")
    parser.add_argument("--in-turn", action="store_true")
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    measure(" ".join(options.script), options.script, options.timer, options.pairs, options.in_turn)
