"""What `steptime try` and the processes of a trial tell each other, through the scratch folder."""

from __future__ import annotations

from dataclasses import dataclass, field

PLAN, RESULT = "plan.json", "result.json"


@dataclass(slots=True)
class LoaderFacts:
    """The loader that feeds the training steps."""

    workers: int
    persistent: bool
    pinned: bool
    is_stream: bool
    batches: int | None  # in an epoch
    samples: int | None
    first_wait_s: float = 0.0  # for its first batch


@dataclass(slots=True)
class Survey:
    """What the first trial finds out about the job, by which experiments are chosen."""

    device: str = "cpu"
    has_tensor_cores: bool = False  # or on a CPU, instructions for bfloat16
    threads: int = 1
    cores: int = 1
    workers_needed: int | None = None
    data_share: float = 0.0
    optimizer_to_fuse: str | None = None
    has_convolutions: bool = False
    is_channels_first: bool = False
    is_float32: bool = False  # with autocast off
    is_compiled: bool = False
    flags: dict[str, str] = field(default_factory=dict)
    loader: LoaderFacts | None = None
    trainer: str | None = None
    trainer_arguments: list[str] = field(default_factory=list)
    advised: list[str] = field(default_factory=list)  # experiments, the largest finding first
    lines: dict[str, tuple[str, int]] = field(default_factory=dict)  # to edit, by experiment


@dataclass(slots=True)
class Plan:
    """What one trial is to do. It ends after its steps, or else once `seconds` have passed."""

    experiments: list[str]
    warmup: int
    steps: int
    seconds: float | None = None
    survey: Survey | None = None  # None in the trial that makes it
    short_epochs: int | None = None  # cut each epoch to this many batches, and note their samples


@dataclass(slots=True)
class DataCheck:
    """What a trial with short epochs has seen of the training samples."""

    repeated_share: float  # of the samples, those that came before in the same epoch
    repeats_epochs: bool | None  # the second epoch had just the first one's samples, in its order
    has_stale_workers: bool  # the dataset was changed, and its persistent workers did not see it
    is_random: bool | None  # the same indices gave other samples in the second epoch


@dataclass(slots=True)
class Result:
    steps: int  # that were measured
    seconds: float  # from the start of the first of those to the start of the one after the last
    warmup_s: float
    epoch_starts: int  # in those steps
    work: dict[str, float]  # per step, by unit
    losses: list[str]  # as text, since JSON has no NaN
    ran_out: bool  # the script ended before the trial did
    loader: LoaderFacts | None = None
    survey: Survey | None = None
    data: DataCheck | None = None
