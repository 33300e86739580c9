"""Prints to the job's stderr, which may be closed or gone."""

from __future__ import annotations

import contextlib
import sys

from otel_steptime.report import tables
from otel_steptime.stats.model import Summary


def print_text(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # nowhere left to say so
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def print_summary(summary: Summary) -> None:
    """All but the last line, which has to wait for the flush."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()  # so that the job's last lines come first in a shared log
    if not summary.sections:
        print_text(tables.nothing_recorded(summary))
        return
    from otel_steptime.report import text

    style = text.Style()
    with contextlib.suppress(ValueError, AttributeError):
        style = text.Style.of(sys.stderr)
    print_text(f"\n{text.render(summary, style, traces=False)}\n")
