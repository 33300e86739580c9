"""Durations in bounded memory: exact count, sum and extremes, and percentiles within 1%."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, field

# A bucket spans 1%, so a nanosecond to a month takes 3,600 at most.
_LOG_GROWTH = math.log(1.01)


@dataclass
class Distribution:
    """A logarithmic sketch, as in DDSketch, that takes whole batches.

    A bucket answers with the mean of its values, so that a constant time comes back exactly.
    """

    count: int = 0
    total: int = 0
    squares: float = 0.0
    min: int = 0
    max: int = 0
    buckets: dict[int, tuple[int, int]] = field(default_factory=dict)  # index: count, total
    # Sorting many values into buckets at once costs far less. These count once that is done.
    pending: list[int] = field(default_factory=list, compare=False)

    def settle(self) -> None:
        """Sort the pending values into buckets. Call this before reading any figure."""
        if not self.pending:
            return
        settled = self.copy()
        values, settled.pending = settled.pending, []
        settled.extend(values)
        vars(self).update(vars(settled))  # in one call, which no signal handler can cut short

    def add_estimates(self, values: list[int]) -> None:
        """Add values that were not measured. They count in the mean, but in no percentile."""
        self.count += len(values)
        self.total += sum(values)
        self.squares += math.hypot(*values) ** 2

    def copy(self) -> Distribution:
        """Return a copy. It is left unsettled, since aggregation waits while it is made."""
        figures = self.count, self.total, self.squares, self.min, self.max
        return Distribution(*figures, dict(self.buckets), self.pending[:])

    def extend(self, values: list[int]) -> None:
        """Add nanosecond values. Sorts `values` in place."""
        if not values:
            return
        values.sort()
        self._widen(len(values), sum(values), values[0], values[-1])
        self.squares += math.hypot(*values) ** 2
        begin, buckets = 0, self.buckets
        while begin < len(values):
            value = values[begin]
            index = int(math.log(value) / _LOG_GROWTH) if value > 0 else -1
            end = bisect_left(values, math.exp((index + 1) * _LOG_GROWTH), begin + 1)
            count, total = buckets.get(index, (0, 0))
            buckets[index] = count + end - begin, total + sum(values[begin:end])
            begin = end

    def merge(self, other: Distribution) -> None:
        if other.count:
            self._widen(other.count, other.total, other.min, other.max)
            self.squares += other.squares
            own = self.buckets
            for index, (count, total) in other.buckets.items():
                had_count, had_total = own.get(index, (0, 0))
                own[index] = had_count + count, had_total + total

    def _widen(self, count: int, total: int, low: int, high: int) -> None:
        self.min = min(self.min, low) if self.buckets else low
        self.max = max(self.max, high)
        self.count += count
        self.total += total

    @property
    def mean(self) -> float:
        return self.total / self.count

    def quantile(self, q: float, *, among: int = 0) -> float:
        """Return the nearest-rank quantile. With `among`, zeros make the count up to that many."""
        zeros = max(0, among - self.count)
        rank = max(1, math.ceil(q * (self.count + zeros) - 1e-9)) - zeros
        if rank <= 0:
            return 0.0
        measured = sum([count for count, _ in self.buckets.values()])
        rank = -(-rank * measured // self.count) if self.count else rank
        for index in sorted(self.buckets):
            count, total = self.buckets[index]
            rank -= count
            if rank <= 0:
                return total / count
        return self.max

    def deviation(self, *, among: int = 0) -> float | None:
        """Return the sample standard deviation, with zeros as in `quantile`."""
        count = max(self.count, among)
        if count < 2:
            return None
        spread = self.squares - self.total**2 / count
        return math.sqrt(spread / (count - 1)) if spread > self.squares * 1e-12 else 0.0
