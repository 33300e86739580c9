"""Defines what is recorded about the making of one batch. batch_timer.py does the timing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

COLLATE = ("collate",)
# Maps a file, line and function to its share of the batch's time and its number of calls.
BatchLines = dict[tuple[str, int, str], tuple[float, int]]
BatchTracer = Callable[[Callable[[], Any]], tuple[Any, BatchLines]]


@dataclass(frozen=True, slots=True)
class BatchProfile:
    """Says which library calls took a batch's time, and what else was wasteful in making it."""

    calls: dict[str, float]  # by the names of the calls, outermost first: their share of the time
    # The batch's time without our estimate of the profiler's cost, which those are shares of, and
    # with it. It is None if the profile ended before the batch did.
    time_bounds_ns: tuple[int, int] | None
    double_precision_in: str | None  # a function that made float64 arrays that the batch lacks
    indices_are_tensors: bool


BatchProfiler = Callable[[Callable[[], Any], object], tuple[Any, BatchProfile | None]]


class LoaderInfo(NamedTuple):
    """Describes a DataLoader and the batches that it makes."""

    workers: int
    persistent: bool
    batch_size: int | None
    length: int | None  # in batches
    is_stream: bool = False
    has_own_generator: bool = False  # of random numbers, which each worker would copy
    tensors: int = 0  # in a batch
    batch_bytes: int = 0
    pid: int = 0  # the process that makes the batches

    @property
    def items_path(self) -> tuple[str]:
        """The path of the part of a batch's time in which the dataset makes the samples."""
        return ("__iter__",) if self.is_stream else ("__getitem__",)


class BatchTiming(NamedTuple):
    """Holds the time and resources that making one batch took."""

    loader: LoaderInfo
    worker: int | None  # None for the job's own process
    began_ns: int  # since 1970
    time_ns: int
    parts: dict[tuple[str, ...], int]  # empty where only the whole was timed
    cpu_ns: int
    core_wait_ns: int
    disk_bytes: int
    lines: BatchLines | None = None
    profile: BatchProfile | None = None
