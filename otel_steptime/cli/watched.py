"""What `steptime run` does inside the processes that it watches."""

from __future__ import annotations

import os

from otel_steptime.integrations.auto import instrument
from otel_steptime.run import at_exit, current_engine, setup
from otel_steptime.settings import variable

MAIN_PROCESS = "STEPTIME_MAIN_PROCESS"


def start() -> None:
    """The script's first phase starts the run."""
    instrument()


def report_even_nothing() -> None:
    if current_engine() is None and variable(MAIN_PROCESS) == str(os.getpid()):
        for name in ("STEPTIME_RUN_DIR", "STEPTIME_ENDPOINT", "STEPTIME_STALL_AFTER"):
            os.environ.pop(name, None)  # nothing to keep or send, and too late to start a thread
        os.environ["OTEL_TRACES_EXPORTER"] = "none"
        instrument()  # for its note on why no step was found
        setup(handle_signals=False)
        at_exit()
