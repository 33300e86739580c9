"""A process's running totals: plain data of bounded size, which can be saved and merged.

Times are nanoseconds. A path in a loop is relative to its step.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

from otel_steptime._util.threads import yield_gil
from otel_steptime.aggregate.distribution import Distribution

# Among a loop's `origins`.
OWN_COUNT = "the script's own count"
COUNTED_FLOPS = "the operators that a step ran"

Path = tuple[str, ...]
Milestone = tuple[int, int, int, int]  # the next number, and the time in steps, data, compiles
SampledStep = tuple[int, ...]  # its ordinal, number and work, then its time in each `Use`


@dataclass
class SectionTotals:
    """The calls of one path in one category."""

    path: Path
    category: str
    times: Distribution = field(default_factory=Distribution)
    errors: int = 0
    uncounted_ns: int = 0  # its children's time in calls that are still open, or were no calls
    overlap_ns: int = 0  # its children's time that ran side by side, or after its own end
    device_ns: int = 0
    starved_ns: int = 0  # device time of the calls in which the device had nothing queued
    host_ns: int | None = None
    paused: bool = False  # it is no part of the step around it
    estimated_ns: int = 0  # of its calls in unsampled steps


@dataclass
class PartTotals:
    """A section's time in each steady step that had it."""

    path: Path
    category: str
    times: Distribution = field(default_factory=Distribution)
    device_ns: int = 0
    starved_ns: int = 0  # as a row's


@dataclass
class UnitTotals:
    work: float = 0
    unknown_ns: int = 0  # the time of steps whose amount is unknown
    steady_work: float = 0
    steady_unknown_ns: int = 0
    steady_steps: int = 0  # that counted this unit, or failed to
    min_rate: float | None = None
    max_rate: float | None = None
    steady_squares: float = 0


@dataclass
class HistoryBucket:
    """Consecutive steady steps: one point of a loop's history."""

    first_step: int
    steps: int = 0
    total_ns: int = 0
    max_ns: int = -1
    max_step: int = 0
    parts: dict[str, int] = field(default_factory=dict)  # the step's own children
    work: float = 0
    readings: dict[str, float] = field(default_factory=dict)


@dataclass(slots=True)
class TimelineEntry:
    """One section in a slow step's timeline."""

    path: Path
    start_ns: int
    duration_ns: int


@dataclass(slots=True)
class SlowStep:
    number: int
    time_ns: int
    gc_ns: int
    parts: list[tuple[Path, int]]
    timeline: list[TimelineEntry]
    trace_id: str | None = None
    rank: int | None = None
    readings: dict[str, int] = field(default_factory=dict)
    expected_ns: int | None = None  # by recent steps with as much work
    watched: bool = True
    file: str | None = None  # the line that took most of it
    line: int | None = None
    source: str | None = None


@dataclass
class LoaderTotals:
    """The batches of a loop's steady steps."""

    workers: int
    batch_size: int | None
    batches: int = 0
    time_ns: int = 0
    cpu_ns: int = 0
    core_wait_ns: int = 0
    disk_bytes: int = 0
    parts: list[tuple[Path, int]] = field(default_factory=list)
    persistent: bool = False
    tensors: int = 0  # in a batch
    batch_bytes: int = 0
    length: int | None = None  # in batches
    is_stream: bool = False  # its dataset is an `IterableDataset`
    has_own_generator: bool = False  # its dataset keeps a generator of random numbers


@dataclass(slots=True)
class TrialTotals:
    """One model's steps in a sweep."""

    first_step: int
    steps: int
    steady_steps: int
    steady_ns: int
    steady_work: dict[str, float]


@dataclass
class LoopTotals:
    name: str
    path: Path
    first_ns: int
    last_ns: int
    steps: int = 0
    warmup: int = 0
    failed: int = 0
    interrupted: int = 0
    total_ns: int = 0  # pauses included
    step: Distribution = field(default_factory=Distribution)
    data: Distribution = field(default_factory=Distribution)
    other: Distribution = field(default_factory=Distribution)
    parts: list[PartTotals] = field(default_factory=list)
    units: dict[str, UnitTotals] = field(default_factory=dict)
    history: list[HistoryBucket] = field(default_factory=list)
    slowest: list[SlowStep] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)  # of each unit's amount, in words
    completed_ns: int | None = None  # the time of all completed steps, warm-up too
    readings: dict[str, int] = field(default_factory=dict)  # summed over the steady steps
    loader: LoaderTotals | None = None
    sample: list[SampledStep] = field(default_factory=list)
    counted: int = 0  # steps that were not sampled
    trials: list[TrialTotals] = field(default_factory=list)  # none, or several
    warmup_parts: list[PartTotals] = field(default_factory=list)  # only while no step is steady

    def distributions(self) -> list[Distribution]:
        parts = (*self.parts, *self.warmup_parts)
        return [self.step, self.data, self.other, *(part.times for part in parts)]


def main_loop(loops: list[LoopTotals]) -> LoopTotals | None:
    """Return the loop named "train", else the one that took longest."""
    return max(loops, key=lambda loop: (loop.name == "train", loop.total_ns), default=None)


class LineScope:
    """A line's time is that of a step, but for the last two, where it is that of the whole run."""

    EACH_STEP = "each step"
    SOMETIMES = "now and then"
    IN_WORKERS = "in workers"
    BETWEEN_STEPS = "between steps"
    OUTSIDE_LOOPS = "outside loops"


@dataclass(slots=True)
class LineTime:
    """A line's time in one role. With no `source`, it is a whole function of a trainer's."""

    loop: str | None
    file: str
    line: int
    function: str
    source: str | None
    section: Path
    ns: float
    when: str
    role: str | None  # forward, backward, optimizer, data or checkpoint, if it is inside one
    is_call: bool  # the time is PyTorch's, in that role
    calls: float | None = None
    repeats: bool = False  # it is in a loop of its function's
    nodes: float = 0  # that it adds to autograd's graph
    backward_ns: float = 0  # of that part of the graph
    grew_ns: float = 0  # from the first line profile to the latest
    host_ns: float | None = None  # where `ns` is the device's
    idle_ns: float | None = None  # in which that had nothing queued


@dataclass(slots=True)
class LayerTime:
    loop: str
    name: str
    type: str
    depth: int
    calls: float = 0
    forward_ns: float = 0
    backward_ns: float = 0
    own_ns: float = 0  # without the layers in it
    products: int = 0  # of numbers in a forward pass, where we can tell
    table_rows: int = 0  # of an embedding with dense gradients
    rows_used: int = 0
    file: str | None = None  # the line that calls it
    line: int | None = None

    @property
    def ns(self) -> float:
        return self.forward_ns + self.backward_ns


@dataclass(slots=True, frozen=True)
class MistakeEvidence:
    """Something in the job's state that may be a mistake, with the line that has set it."""

    name: str
    figures: list[float]
    file: str | None = None
    line: int | None = None
    source: str | None = None


@dataclass(slots=True, frozen=True)
class MemoryReading:
    step: int  # how many had run
    at_s: float
    host_bytes: int
    workers_bytes: int | None
    device_bytes: int | None
    reserved_bytes: int  # the process's address space
    workers_reserved_bytes: int | None = None


@dataclass(slots=True, frozen=True)
class GrowingVariable:
    """A variable of the job's that has grown."""

    name: str
    kind: str  # what has: its items, its graph, its bytes or its open figures
    per_step: float
    item_bytes: int
    item_has_graph: bool
    is_bounded: bool

    @property
    def keeps_graphs(self) -> bool:
        return self.kind == "graph" or self.item_has_graph

    @property
    def bytes_per_step(self) -> float:
        return self.per_step * (1 if self.kind == "bytes" else self.item_bytes)


@dataclass(slots=True, frozen=True)
class MemoryTotals:
    host_bytes: int
    workers_bytes: int | None
    limit_bytes: int
    room_bytes: int  # until that, with what others use
    device_room_bytes: int | None
    ranks: int  # that share the room
    history: list[MemoryReading] = field(default_factory=list)  # in steady steps
    holders: list[GrowingVariable] = field(default_factory=list)


@dataclass(slots=True, frozen=True)
class DeviceParts:
    """What filled the device's memory, in bytes. A part that we cannot tell is None."""

    weights: int | None
    gradients: int | None
    optimizer: int | None
    activations: int | None  # with the step's temporary tensors
    other: int | None  # tensors that the job keeps from step to step
    unused_reserved: int


@dataclass(slots=True, frozen=True)
class DeviceLine:
    """A line whose tensors were alive on the device at one moment."""

    file: str
    line: int
    source: str | None
    bytes: int
    layer: str | None = None  # the class of the innermost module that made them


@dataclass(slots=True, frozen=True)
class GpuReadings:
    """Means over the run, but for the energy's sum and the highest temperature."""

    utilization: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    temperature_c: float | None = None
    throttled_share: float | None = None  # by heat or a power brake


@dataclass(slots=True, frozen=True)
class Cpus:
    ranges: list[tuple[int, int]]  # that the process may run on, each with its end
    quota: float | None  # its container's, in cores


@dataclass(slots=True, frozen=True)
class Environment:
    """What may differ between two runs of one command."""

    pid: int
    commit: str | None
    dirty: bool | None
    versions: dict[str, str]
    switches: dict[str, str]


@dataclass
class CompileTotals:
    graphs: int = 0
    operators: int = 0
    total_ns: int = 0
    late: int = 0  # graphs compiled in a step after the warm-up
    late_ns: int = 0
    late_steps: list[tuple[str, int]] = field(default_factory=list)  # the first few
    repeats: int = 0  # graphs that were compiled again within the warm-up
    repeats_ns: int = 0
    reason: str | None = None  # of the first late one, or else the last repeat, with its place
    file: str | None = None
    line: int | None = None


@dataclass(slots=True, frozen=True)
class FastestChoice:
    """What one `fastest` callable decided."""

    name: str
    decision: str
    baseline_s: float
    candidate_s: float


@dataclass(slots=True, frozen=True)
class Sync:
    """A source line at which the host waits for the GPU."""

    file: str
    line: int
    per_step: float


class DeviceState:
    IDLE = "idle"  # it has done all that the host has queued
    STUCK = "stuck"
    UNKNOWN = "unknown"


@dataclass(slots=True, frozen=True)
class Stall:
    """Where a process is, that has completed no step for too long; or its device, if stuck."""

    loop: str
    step: int
    path: Path
    for_ns: int
    waiting: bool  # in a collective, or where one may be
    routine: bool  # in a checkpoint or a compilation, or between steps
    line: str  # the innermost of the job's own code
    stack: str
    device: str | None = None  # a `DeviceState`, in a job that has one
    advancing: bool = False  # it is busy with something else, such as validation, and not stuck


@dataclass(slots=True)
class Attempt:
    """One run's share of a job."""

    job: str | None
    run_id: str | None
    restarts: list[int]  # by Slurm, and by torchrun
    command: str
    started_at: float  # seconds since 1970
    wall_ns: int
    startup_ns: int | None
    world_size: int
    state: str  # running, stuck, ended, failed or killed
    own_numbers: bool = False
    eval_ns: int = 0
    checkpoint_ns: int = 0
    checkpoints: int = 0
    saved: Milestone | None = None  # at the last checkpoint
    milestones: list[Milestone] = field(default_factory=list)
    alive_at: float | None = None  # when it wrote this, in seconds since 1970
    no_loader_ns: int = 0  # of `eval_ns`: inferred from the model's calls alone


@dataclass(slots=True, frozen=True)
class RunInfo:
    command: str
    versions: dict[str, str]
    busy_share: float | None = None  # of the machine's cores, with other processes
    knows_start: bool = True
    imports_ns: int | None = None  # of its start-up


@dataclass(slots=True)
class RecentFigures:
    """A loop's latest steps."""

    loop: str
    step: int  # how many are done
    last_step: int | None
    step_s: float
    rates: dict[str, float]
    split: dict[str, float]  # seconds a step
    history: list[float]  # of the first rate


@dataclass(slots=True)
class RunProgress:
    """What rank 0 saves every few seconds."""

    attempt: Attempt
    recent: RecentFigures | None = None


@dataclass(slots=True, frozen=True)
class ExportCounts:
    """Spans by their fate. With `pending`, they add up to all that ended."""

    sent: int = 0
    dropped: int = 0
    not_traced: int = 0
    pending: int = 0
    destination: str | None = None

    @property
    def searchable(self) -> bool:
        """Whether there is somewhere to look a trace up."""
        return self.destination not in (None, "the run folder")

    def plus(self, other: ExportCounts, times: int = 1) -> ExportCounts:
        pairs = zip(astuple(self)[:4], astuple(other)[:4], strict=True)
        sent, dropped, not_traced, pending = (mine + times * theirs for mine, theirs in pairs)
        return ExportCounts(
            sent, dropped, not_traced, pending, self.destination or other.destination
        )


@dataclass(slots=True, frozen=True)
class Identity:
    service: str | None = None
    run_id: str | None = None
    host: str | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that costs time or memory, or that may be worth trying. Use `Finding.of`."""

    kind: str
    message: str  # the whole text. A finding from an older file has only this
    loop: str | None = None
    step: int | None = None
    rank: int | None = None
    section: Path | None = None
    saves_share: float | None = None  # of the run's time, were it fixed
    facts: Mapping[str, Any] = field(default_factory=dict)  # in JSON, keys of the finding itself
    title: str | None = None
    evidence: str | None = None
    advice: str | None = None
    experiment: str | None = None  # the name under which `steptime try` tests the advice

    @classmethod
    def of(cls, kind: str, title: str, evidence: str, advice: str, **fields: Any) -> Finding:
        """Make one from its three texts, which are whole sentences. The last two may be empty."""
        texts = [text.strip() or None for text in (title, evidence, advice)]
        message = " ".join(filter(None, texts))
        return cls(kind, message, title=texts[0], evidence=texts[1], advice=texts[2], **fields)


@dataclass(frozen=True, slots=True)
class OperatorTime:
    """One of PyTorch's operators in one layer, in the step that was profiled by operator."""

    loop: str
    name: str
    calls: int
    mean_s: float  # of all its calls in the step, without the operators that it calls
    share: float | None  # of the step
    layer: str | None


@dataclass(slots=True)
class Totals:
    identity: Identity = field(default_factory=Identity)
    timing: str = "host"
    wall_ns: int = 0
    outside_ns: int = 0
    rows: list[SectionTotals] = field(
        default_factory=list
    )  # first seen first; the root's path is ()
    loops: list[LoopTotals] = field(default_factory=list)
    fallbacks: dict[str, int] = field(default_factory=dict)
    compiles: CompileTotals = field(default_factory=CompileTotals)
    choices: list[FastestChoice] = field(default_factory=list)
    export: ExportCounts | None = None
    data_parallel_size: int | None = None
    finished: bool = False
    notes: list[str] = field(default_factory=list)
    device: str | None = None
    device_name: str | None = None
    peak_memory_bytes: int | None = None
    syncs: list[Sync] | None = None  # None where nobody looked
    overhead_ns: int | None = None  # our own cost
    cores: float | None = None  # that the process and its workers may use
    stall: Stall | None = None
    about: RunInfo | None = None
    attempt: Attempt | None = None
    earlier: list[Attempt] = field(default_factory=list)
    peak_flops: float | None = None  # of one device
    precision: str | None = None  # where that peak is from the table
    overhead_measured: bool = False  # and not estimated
    findings: list[Finding] = field(default_factory=list)  # those that the monitors make
    detail: bool = False  # lines were profiled
    lines: list[LineTime] = field(default_factory=list)
    layers: list[LayerTime] = field(default_factory=list)
    signs: list[MistakeEvidence] = field(default_factory=list)
    memory: MemoryTotals | None = None
    device_parts: DeviceParts | None = None  # at the peak, or as the memory ran out
    device_lines: list[DeviceLine] = field(default_factory=list)
    error: str | None = None  # the exception that ended the script, and its line
    gpu: GpuReadings | None = None
    setup: Environment | None = None
    cpus: Cpus | None = None
    may_share_batches: bool = False  # among an unknown number of ranks
    is_data_parallel: bool = True  # false where nothing shows that the ranks' batches differ
    flops_at_least: bool = False  # some of the work could not be counted
    operators: list[OperatorTime] = field(default_factory=list)
    monitors: dict[str, dict[str, Any]] = field(default_factory=dict)  # see `Monitor.figures`

    def settle(self) -> None:
        """Count the pending values of every distribution. Call this before reading one."""
        in_loops = [times for loop in self.loops for times in loop.distributions()]
        for times in in_loops + [row.times for row in self.rows]:
            times.settle()
            yield_gil()
