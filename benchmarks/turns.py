"""Compares processes' CPU time on a machine whose speed drifts: they take short turns."""

import contextlib
import itertools
import signal
import statistics
import subprocess
import sys
import time


def serve(turn):
    """In a contender: runs `turn` when told to. It may return CPU seconds that are not to count."""
    left_out = 0.0
    print(time.process_time(), flush=True)
    for _ in sys.stdin:
        left_out += turn() or 0
        print(time.process_time() - left_out, flush=True)


def take_turns(contenders, turns):
    """The CPU seconds of each turn, by contender. Each is its arguments and its environment."""
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes, totals = {}, {}
        for name, (arguments, env) in contenders.items():
            command = [sys.executable, "-W", "ignore", *map(str, arguments)]
            processes[name] = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
            totals[name] = [float(processes[name].stdout.readline())]
            stack.callback(processes[name].send_signal, signal.SIGCONT)
            processes[name].send_signal(signal.SIGSTOP)
        for _ in range(turns):
            for name, process in processes.items():
                process.send_signal(signal.SIGCONT)
                print(file=process.stdin, flush=True)
                totals[name].append(float(process.stdout.readline()))
                # Or its threads would use CPU time in all the others' turns too.
                process.send_signal(signal.SIGSTOP)
    return {name: [b - a for a, b in itertools.pairwise(each)] for name, each in totals.items()}


def spread(values, form="{:+.1%}"):
    """The median of several rounds, and their range."""
    low, middle, high = map(form.format, (min(values), statistics.median(values), max(values)))
    return f"{middle} ({low} to {high})"
