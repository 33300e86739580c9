"""The rule for memory that keeps growing."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from otel_steptime._util.units import size
from otel_steptime.aggregate.totals import (
    Finding,
    GrowingVariable,
    MemoryReading,
    MemoryTotals,
    Totals,
    main_loop,
)
from otel_steptime.report.rules import TIP
from otel_steptime.report.user_terms import hint

URGENT_S = 86_400
_PARTS, LEAST_POINTS, _LEAST_STEPS = 5, 10, 20
_PARTS_FOR_RATE = LEAST_POINTS
_LEAST_BYTES, _WORTH_A_TIP_BYTES = 32 << 20, 256 << 20
_LONG_ENOUGH_S = 30
_STEADY = 0.35  # each part's rise, as a share of the mean one. A warm-up's or a cache's dies down
# A replay buffer is meant to fill up. Any other buffer, such as a `log_buffer`, may well leak.
_REPLAY_BUFFER = re.compile(r"(?i)replay|experience|(?<![\w'])(buffer|memory|rb)\b")
_PLACES = {
    "host": "The process's memory",
    "workers": "The loader's workers' memory",
    "device": "The GPU's memory",
}
_COPIES = (
    "Most likely they copy the Python objects that they read from the job.",
    "Keep the dataset's lists in NumPy arrays or tensors.",
)
_CACHES = (
    "They allocate it themselves.",
    "Look for a cache in the dataset, such as functools.cache.",
)


class Growth(NamedTuple):
    """A steady rise of the memory in one place: the host, the workers or the device."""

    where: str
    bytes_per_step: float
    time_left_s: float | None
    now_bytes: int
    holder: GrowingVariable | None
    is_filling: bool  # something that is meant to fill up
    is_sure: bool  # else the run is too short to tell
    is_copied: bool  # the workers use more of what they had reserved


class PileUp(NamedTuple):
    """How far the memory in one place rose within one validation."""

    loop: str
    where: str
    levels: tuple[int, ...]  # the bytes in use at each reading
    steps: int
    growing: list[GrowingVariable]

    @property
    def bytes(self) -> int:
        return self.levels[-1] - self.levels[0]

    @property
    def is_sure(self) -> bool:
        """Whether we know the holder, or else saw more rises than the first batches would cause."""
        rises = sum(b - a >= _LEAST_BYTES / 4 for a, b in itertools.pairwise(self.levels))
        return bool(self.holder) or rises >= _PARTS

    @property
    def holder(self) -> GrowingVariable | None:
        return _holder(self.growing, self.bytes / self.steps)


class _Rise(NamedTuple):
    first: MemoryReading
    last: MemoryReading
    bytes_per_step: float


def memory_growth(totals: Totals) -> Iterator[Finding]:
    loop = main_loop(totals.loops)
    for growth in growths(totals.memory) if totals.memory else ():
        if growth.is_sure and not growth.is_filling:
            facts = {
                "where": growth.where,
                "bytes_per_step": growth.bytes_per_step,
                "time_left_s": growth.time_left_s,
                "holder": growth.holder.name if growth.holder else None,
            }
            name = loop.name if loop else None
            yield Finding.of("memory_growth", *_texts_of(growth), loop=name, facts=facts)


def piles_up_in_validation(found: PileUp, totals: Totals) -> Iterator[Finding]:
    """A metric may need every prediction, so only kept graphs are a fault. The rest is a tip."""
    holder = found.holder
    keeps_graphs = bool(holder and holder.keeps_graphs)
    if keeps_graphs:
        advice = "Validate under `torch.no_grad()`, unless its metric needs gradients."
    elif found.bytes >= _WORTH_A_TIP_BYTES:
        advice = "Keep only what the metric needs from each batch, such as the predicted classes."
        advice += hint("keep_less_in_validation", totals)
    else:
        return
    evidence = f"{_what_it_holds(holder)[0]} " if holder else ""
    yield Finding.of(
        "mistake" if keeps_graphs else TIP,
        f"{_PLACES[found.where]} rises by {size(found.bytes)} or more within one validation.",
        f"{evidence}A larger validation set would need more.",
        advice,
        loop=found.loop,
        facts={"cause": "validation_graphs" if keeps_graphs else "validation_memory"},
    )


def memory_notes(totals: Totals) -> list[str]:
    """Notes on growth that is no fault, or that the run is too short to judge."""
    found = growths(totals.memory) if totals.memory else ()
    return [message_of(each) for each in found if each.is_filling or not each.is_sure]


def growths(memory: MemoryTotals) -> Iterator[Growth]:
    for where in _PLACES:
        points = [each for each in memory.history if getattr(each, f"{where}_bytes") is not None]
        if (rise := _steady_rise(points, f"{where}_bytes")) is None:
            continue
        first, last, each_step = rise
        grown = getattr(last, f"{where}_bytes") - getattr(first, f"{where}_bytes")
        each_second = each_step * (last.step - first.step) / (last.at_s - first.at_s)
        room = memory.device_room_bytes if where == "device" else memory.room_bytes / memory.ranks
        holder = None if where == "workers" else _holder(memory.holders, each_step)
        is_brief = where == "host" and last.at_s - first.at_s < _LONG_ENOUGH_S
        is_sure = not is_brief or bool(holder) or grown >= 8 * _LEAST_BYTES  # the heap may settle
        reserved = (last.workers_reserved_bytes or 0) - (first.workers_reserved_bytes or 0)
        # Memory that was reserved long ago and is only now being used, as by `np.zeros`.
        is_filling = (
            where == "host"
            and last.reserved_bytes - first.reserved_bytes < grown / 10
            and grown > 4 * _LEAST_BYTES
        )
        if holder:
            is_filling = not holder.keeps_graphs and (
                holder.is_bounded or bool(_REPLAY_BUFFER.search(holder.name))
            )
        now_bytes = getattr(points[-1], f"{where}_bytes")
        yield Growth(
            where,
            each_step,
            None if room is None else room / each_second,
            now_bytes,
            holder,
            is_filling,
            is_sure,
            is_copied=reserved < grown / 2,
        )


def _steady_rise(points: list[MemoryReading], key: str) -> _Rise | None:
    """Find a rise in the low points of the parts of the run, which a sawtooth leaves alone."""
    if len(points) < LEAST_POINTS or points[-1].step - points[0].step < _LEAST_STEPS:
        return None
    levels = list(map(attrgetter(key), points))
    if max(levels) - min(levels) < _LEAST_BYTES:
        return None
    later = points[len(points) // 2 :]  # a leak may follow a warm-up, or begin late
    for recent in (points, later):
        lows = _low_points(recent, key, _PARTS)
        if len(recent) < LEAST_POINTS or any(
            a.step >= b.step or a.at_s >= b.at_s for a, b in itertools.pairwise(lows)
        ):
            continue
        grown = getattr(lows[-1], key) - getattr(lows[0], key)
        least = _STEADY * grown / (lows[-1].step - lows[0].step)
        pairs = [*itertools.pairwise(lows), (lows[-1], recent[-1])]
        rising = all(
            getattr(b, key) - getattr(a, key) >= least * (b.step - a.step) for a, b in pairs
        )
        if rising and grown >= _LEAST_BYTES and (rate := _bytes_per_step(recent, key)) > 0:
            return _Rise(lows[0], lows[-1], rate)
    return None


def _low_points(points: list[MemoryReading], key: str, parts: int) -> list[MemoryReading]:
    edges = [round(len(points) * part / parts) for part in range(parts + 1)]
    return [min(points[a:b], key=attrgetter(key)) for a, b in itertools.pairwise(edges)]


def _bytes_per_step(points: list[MemoryReading], key: str) -> float:
    """Return the median slope. A reading falls anywhere in its step, so one slope can be off."""
    slopes: list[float] = [
        (getattr(b, key) - getattr(a, key)) / (b.step - a.step)
        for a, b in itertools.combinations(_low_points(points, key, _PARTS_FOR_RATE), 2)
        if b.step > a.step
    ]
    return statistics.median(slopes)


def _holder(holders: list[GrowingVariable], bytes_per_step: float) -> GrowingVariable | None:
    explains = [each for each in holders if each.bytes_per_step >= bytes_per_step / 4]
    largest = max(explains, key=lambda each: each.bytes_per_step, default=None)
    return largest or next(
        (each for each in holders if each.keeps_graphs or each.kind == "figures"), None
    )


def message_of(growth: Growth) -> str:
    return " ".join(filter(None, _texts_of(growth)))


def _texts_of(growth: Growth) -> tuple[str, str, str]:
    """Return the title, the evidence and the advice."""
    amount, now = size(round(growth.bytes_per_step)), size(growth.now_bytes)
    title = f"{_PLACES[growth.where]} grows by {amount} per step, and is at {now}."
    if growth.is_filling:
        what = f"`{growth.holder.name}`" if growth.holder else "A buffer that was reserved earlier"
        return title, f"{what} is still filling.", ""
    if not growth.is_sure:
        return title, "", "Run for a minute to tell whether that is a leak."
    if growth.holder:
        evidence, advice = _what_it_holds(growth.holder)
    elif growth.where == "workers":
        evidence, advice = _COPIES if growth.is_copied else _CACHES
    else:
        evidence, advice = "", "Take calls out of the loop until the growth stops."
    if (left_s := growth.time_left_s) is not None:
        units = [(2 * URGENT_S, URGENT_S, "days"), (7200, 3600, "hours"), (120, 60, "minutes")]
        said = (f"{left_s / n:,.0f} {name}" for least, n, name in units if left_s >= least)
        evidence = f"At that rate it runs out in {next(said, f'{left_s:.0f} s')}. {evidence}"
    return title, evidence.strip(), advice


def _what_it_holds(holder: GrowingVariable) -> tuple[str, str]:
    """Return the evidence on a growing variable, and the advice."""
    if holder.keeps_graphs:
        return f"`{holder.name}` keeps every step's graph.", "Add .item() or .detach()."
    if holder.kind == "figures":
        return "Matplotlib's open figures pile up.", "Call plt.close(figure)."
    amount = size(round(holder.per_step))
    if holder.kind != "bytes":
        items = "one item" if 0.9 < holder.per_step < 1.1 else f"{holder.per_step:.2g} items"
        amount = f"{items} of {size(holder.item_bytes)}"
    return f"`{holder.name}` has grown by {amount} per step.", "Keep less in it, or write it out."
