"""Prints to the job's stderr, which may be closed, gone, or a pipe that nobody reads."""

from __future__ import annotations

import sys

from otel_steptime.diagnostics import has_room, ignoring
from otel_steptime.report import sentences
from otel_steptime.stats.model import Summary

_PIECE = 1000  # characters: a pipe that has room at all has it for these
_PATIENCE_S = 0.5  # for a reader that is only slow


def print_text(text: str, *, wait: bool = False) -> None:
    """What finds no room is left out. With `wait`, a reader gets a moment to make some."""
    text += "\n"
    with ignoring(OSError, ValueError, AttributeError):  # nowhere left to say so
        for at in range(0, len(text), _PIECE):
            if not has_room(sys.stderr, _PATIENCE_S if wait or at else 0):
                return
            sys.stderr.write(text[at : at + _PIECE])
            sys.stderr.flush()


def print_summary(summary: Summary, *, full: bool) -> None:
    """All but the last line, which has to wait for the flush."""
    with ignoring(Exception):
        if has_room(sys.stdout):
            sys.stdout.flush()  # so that the job's last lines come first in a shared log
    if not summary.sections:
        print_text(sentences.nothing_recorded(summary), wait=True)
        return
    from otel_steptime.report import text

    style = text.Style()
    with ignoring(ValueError, AttributeError):
        style = text.Style.of(sys.stderr)
    print_text(f"\n{text.render(summary, style, traces=False, full=full)}\n", wait=True)
