"""`steptime try`: measures what changes would gain, in short trials of the unmodified command."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from otel_steptime._util import launcher
from otel_steptime.cli import try_report
from otel_steptime.cli.commands import write_result
from otel_steptime.cli.run import full_command
from otel_steptime.cli.try_experiments import EXPERIMENTS
from otel_steptime.cli.try_search import Search
from otel_steptime.cli.try_trial import TrialError, TrialRefusedError, TrialRunner
from otel_steptime.export.json_stream import InputError, tell

_MAX_LISTED = 5


def try_changes(args: Namespace) -> int:
    command = _protected_command(args.script, args.module)
    vs = _protected_command(_words_of(args.vs), None) if args.vs is not None else None
    only = args.only.split(",") if args.only else None
    if unknown := [name for name in only or () if name not in EXPERIMENTS]:
        raise InputError(
            f"there is no experiment {unknown[0]!r}. Choose from {', '.join(EXPERIMENTS)}"
        )
    if only and vs:
        raise InputError("--vs is the one experiment, so it does not go with --only")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that no process is left behind
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="steptime-", ignore_cleanup_errors=True) as scratch:
        runner = TrialRunner(Path(scratch).resolve())
        search = Search(runner, command, args.budget, tell)
        try:
            search.run(only, vs)
        except KeyboardInterrupt:
            if not search.baseline.results:
                raise InputError("stopped before the first trial had ended") from None
            tell("stopped: these are the results so far")
        except TrialRefusedError as error:
            raise InputError(
                f"stopped, since the script was about to {error}. Give it a new output folder, "
                "or a flag that leaves that out"
            ) from None
        except TrialError as error:
            raise InputError(f"the command does not run as it is: {error}") from None
        finally:
            _tell_of_new_files(runner.left_files)
    if not search.baseline.results:
        raise InputError("there was no time for a trial: raise --budget")
    result = try_report.to_dict(search)
    write_result(args, result, try_report.panels(result, with_all=bool(only)))
    verdicts = {each["verdict"] for each in result["experiments"]} - {"not_applicable"}
    return 2 if verdicts == {"not_tried"} else 0


def _words_of(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"--vs: {error}") from None


def _protected_command(words: list[str], module: list[str] | None) -> list[str]:
    """Return the command to start. Only a Python program can be kept from changing files."""
    command = full_command(words, module)
    if sys.platform != "linux":
        raise InputError("`steptime try` runs only on Linux")
    nodes = [
        word for at, word in enumerate(command) if "--nnodes" in command[max(0, at - 1)] + word
    ]
    if launcher.detect().world_size > 1 or (nodes and nodes[-1].rpartition("=")[2][:1] not in "1-"):
        raise InputError("`steptime try` runs on one host, and starts the ranks itself")
    program = shutil.which(command[0]) or command[0]
    with open(program, "rb") as file:
        start = file.read(300)
    is_python_script = start.startswith(b"#!") and b"python" in start
    if not (is_python_script or os.path.basename(program).startswith("python")):
        raise InputError(
            f"{command[0]} is no Python program, so we cannot keep it from changing files. "
            "Give the Python command that it runs"
        )
    if {"-I", "-E", "-S"} & set(command[1:3]):
        raise InputError("we cannot protect a Python that runs with -I, -E or -S: leave that out")
    return command


def _tell_of_new_files(paths: list[str]) -> None:
    if paths:
        more = f" and {len(paths) - _MAX_LISTED:,} more" if len(paths) > _MAX_LISTED else ""
        tell(f"the script left these new files: {', '.join(paths[:_MAX_LISTED])}{more}")
