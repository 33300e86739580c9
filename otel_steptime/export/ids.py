"""Ids that never touch the job's random state."""

from __future__ import annotations

import hashlib
import random
import threading

from opentelemetry.sdk.trace.id_generator import IdGenerator

_random = random.SystemRandom()  # no state, so a fork or a seed cannot repeat it


def new_run_id() -> str:
    return f"{_random.getrandbits(48):012x}"


def new_trace_id() -> int:
    return _random.getrandbits(128) or 1


def new_span_id() -> int:
    return _random.getrandbits(64) or 1


def step_trace_id(run_id: str | None, loop: str, number: int, lap: int) -> int:
    """The same on every rank, so that they share the step's trace with no word between them."""
    digest = hashlib.blake2b(repr((run_id, loop, number, lap)).encode(), digest_size=16)
    return int.from_bytes(digest.digest(), "big") or 1


class PresetIds(threading.local, IdGenerator):
    """Gives a tracer the ids that a section has handed out already."""

    trace_id = 0
    span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


preset_ids = PresetIds()
