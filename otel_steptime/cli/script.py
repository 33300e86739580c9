"""`steptime run`: becomes plain `python script.py`, with a start-up hook on its path.

So the script's argv, path, `__main__`, signals and exit status are Python's own, and the
processes that it launches, such as Lightning's other ranks, are timed too.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

from otel_steptime.cli.json_stream import tell
from otel_steptime.cli.watched import MAIN_PROCESS
from otel_steptime.ranks import launch
from otel_steptime.settings import PLAIN, from_environment, make_settings, variable


def run(args: Namespace) -> int:
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    command = ["-m", *args.module, *args.script] if args.module else script
    if not command:
        tell("name a script, or a module after -m")
        return 2
    given = {each.name: value for each in PLAIN if (value := getattr(args, each.name)) is not None}
    try:
        make_settings({**from_environment(skip=given), **given})
    except ValueError as error:
        tell(str(error))
        return 2
    if not args.module and not os.path.exists(command[0]):
        tell(f"there is no script {command[0]}")
        return 2
    folder = given.get("run_dir") or variable("STEPTIME_RUN_DIR")
    name = command[1] if args.module else Path(command[0]).stem
    # Ranks start at different seconds, so they share a folder, which keeps their runs apart.
    stamp = time.strftime("-%Y%m%d-%H%M%S") if launch.detect().world_size == 1 else ""
    given["run_dir"] = os.path.abspath(os.path.expanduser(folder or f"runs/{name}{stamp}"))
    env = os.environ | {f"STEPTIME_{name.upper()}": value for name, value in given.items()}
    hook = str(Path(__file__).with_name("bootstrap"))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [hook, os.environ.get("PYTHONPATH")]))
    env[MAIN_PROCESS] = str(os.getpid())
    if os.name != "posix":  # where exec does not replace the process
        return subprocess.call([sys.executable, *command], env=env)
    os.execve(sys.executable, [sys.executable, *command], env)
