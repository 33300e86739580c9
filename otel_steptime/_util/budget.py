"""Divides the `max_overhead` setting among the parts of our work, and tracks what they spend."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

# Each part's share of `max_overhead`. The rest is for finding and counting every step.
SAMPLED_STEPS = 0.3  # timing the phases of a step, and tracing it
SNAPSHOTS = 0.1
STACK_SAMPLES = 0.1
MEMORY_READINGS = 0.05
LINES = 0.05  # line profiles
# Timing transforms gets a share of the time to load a batch, since a worker knows no step time.
TRANSFORMS = 0.003
_DEFAULT_MAX_OVERHEAD = 0.01


def whole(max_overhead: object) -> float:
    """Return the share of the job's time that all our work together may take.

    `max_overhead="off"` only makes every step a sampled step. The other parts keep their default.
    """
    return max_overhead if isinstance(max_overhead, float) else _DEFAULT_MAX_OVERHEAD


class Allowance:
    """A token bucket for the CPU time that one part of our work may spend.

    It starts full, with `initial_s`, and refills by the part's share of the time that passes.
    """

    def __init__(self, share: float, max_overhead: object, initial_s: float) -> None:
        self._share = share * whole(max_overhead)
        self._max_balance_s = self._balance_s = initial_s
        self._updated_at = time.monotonic()
        self._latest_costs_s = deque([0.0], maxlen=2)

    def spend(self, seconds: float) -> None:
        self._latest_costs_s.append(seconds)
        self._refill()
        self._balance_s -= seconds

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Charge the CPU time that this thread uses inside the `with` block."""
        began_s = time.thread_time()
        try:
            yield
        finally:
            self.spend(time.thread_time() - began_s)

    def wait_s(self) -> float:
        """Return the seconds until the allowance is no longer overdrawn."""
        self._refill()
        return max(0.0, -self._balance_s / self._share)

    def even_gap_s(self, times: int) -> float:
        """Return the shortest even gap at which a full allowance can pay for the work that often.

        Hurrying the first of them would not bring the last one any sooner.
        """
        cost_s = min(self._latest_costs_s)  # one high cost may be chance
        return max(0.0, cost_s - self._max_balance_s / (times - 1)) / self._share

    def _refill(self) -> None:
        now = time.monotonic()
        earned_s = (now - self._updated_at) * self._share
        self._balance_s = min(self._max_balance_s, self._balance_s + earned_s)
        self._updated_at = now
