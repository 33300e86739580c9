"""What the tests share."""

import contextlib
import itertools
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import otel_steptime as st

ROOT = Path(__file__).parents[2]
_DEPRECATED_CALL = re.compile(r"otel_steptime/\S+\.py:\d+: (Future|Deprecation)Warning")


def rows(summary=None):
    """The tree's rows by their joined path."""
    summary = summary or st.summary().to_dict()
    return {"/".join(row["path"]): row for row in summary["sections"]}


def totals(summary=None):
    return {path: round(row["total_s"], 9) for path, row in rows(summary).items()}


def loop(name="train"):
    return st.summary().to_dict()["loops"][name]


def parts(table):
    return {"/".join(part["path"]): round(part["mean_s"], 9) for part in table["sections"]}


def findings(kind=None):
    return [f for f in st.summary().to_dict()["findings"] if kind in (None, f["kind"])]


def spend(clock, name, seconds, *category, **options):
    with st.section(name, *category, **options):
        clock.advance(seconds)


def slow_loader(clock, seconds, items):
    for item in items:
        clock.advance(seconds)
        yield item


def script(folder, code, name="job.py"):
    path = folder / name
    path.write_text(textwrap.dedent(code), encoding="utf-8")
    return str(path)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def launch(*arguments, env=None, **options):
    """A real Python process. Warnings are warnings there, as for a user."""
    env = {**os.environ, "STEPTIME_STRICT": "", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **pipes | options)


def finish(process, status=0, timeout=240):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, err
    assert not _DEPRECATED_CALL.search(err or ""), err
    return out, err


def python(*arguments, status=0, **options):
    return finish(launch(*arguments, **options), status)


# Below the range that the system hands out, and apart for each of pytest's workers.
_ports = itertools.count(20_000 + 200 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]))


def free_port():
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def eventually(ask, seconds=30):
    deadline = time.monotonic() + seconds
    while not (answer := ask()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return answer
