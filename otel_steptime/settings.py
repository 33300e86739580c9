"""A run's settings, from arguments and STEPTIME_* variables, checked before anything starts."""

from __future__ import annotations

import functools
import math
import operator
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar
from urllib.parse import urlsplit

from otel_steptime.timing.current import disabled_by_environment
from otel_steptime.timing.device import Clock, Device

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """Checked values. `setup` says what each means."""

    service_name: str | None = None
    endpoint: str | None = None
    exporter: SpanExporter | None = None
    tracer_provider: TracerProvider | None = None
    timing: str = "auto"
    device: Device | int | str | None = None  # as a string, "cpu"
    warmup_steps: int = 10
    trace_every: int | None = None  # None is "auto"
    run_dir: Path | None = None
    print_summary: bool = True
    clock: Clock | None = None
    ui_url: str | None = None
    exit_timeout: float = 2.5
    handle_signals: bool = True
    nvtx: bool = False
    log_every: int | None = None
    hooks: tuple[Any, ...] = field(default=())
    stall_after: float | None = None
    run_id: str | None = None
    trace_ranks: frozenset[int] | range = range(8)
    data_parallel_size: int | None = None
    otel_variables: bool = True  # false for a run that starts itself and finds them wrong


def _require(condition: object, value: T) -> T:
    if not condition:
        raise ValueError
    return value


def _whole(least: int, value: Any) -> int:
    number = int(value) if isinstance(value, str) else operator.index(value)
    return _require(number >= least and not isinstance(value, bool), number)


def _seconds(value: Any) -> float:
    return _require(0 <= float(value) < math.inf and not isinstance(value, bool), float(value))


def _flag(value: Any) -> bool:
    words = {"1": True, "true": True, "yes": True, "on": True}
    words |= {"0": False, "false": False, "no": False, "off": False}
    return words[str(value).lower()]


def _device(value: Any) -> Device | int | str | None:
    if isinstance(value, Device):
        return value
    text = str(value)
    if text in ("cpu", "cpu:0", "cuda"):
        return None if text == "cuda" else "cpu"
    return _whole(0, text.removeprefix("cuda:"))


def _ranks(value: Any) -> frozenset[int] | range:
    if value == "all":
        return range(2**31)
    if isinstance(value, str) and "," in value:
        value = [part for part in value.split(",") if part.strip()]
    if isinstance(value, str) or not isinstance(value, Iterable):
        return range(_whole(0, value))
    return frozenset(_whole(0, rank) for rank in value)


def web_address(value: Any) -> str:
    address = value if "://" in value else f"http://{value}"
    parts = urlsplit(address)
    well_formed = parts.hostname and parts.port != 0 and not re.search(r"\s", address)
    return _require(well_formed and parts.scheme in ("http", "https"), address)


def _having(*methods: str) -> Callable[[Any], Any]:
    return lambda value: _require(
        all(hasattr(value, name) for name in methods) and not isinstance(value, type), value
    )


def _hooks(value: Any) -> tuple[Any, ...]:
    hooks = tuple(value) if isinstance(value, Iterable) else (value,)
    methods = ("begin", "before_data", "after_data", "after_step", "end")
    usable = (not isinstance(h, type) and any(hasattr(h, m) for m in methods) for h in hooks)
    return _require(all(usable), hooks)


_FLAG = (_flag, "true or false")
_POSITIVE = (functools.partial(_whole, 1), "a whole number, 1 or more")
_PLAIN: dict[str, tuple[Callable[[Any], Any], str]] = {
    "service_name": (lambda v: _require(isinstance(v, str) and v, v), "a string that is not empty"),
    "endpoint": (web_address, "an address such as localhost:4318 or https://host:4318/v1/traces"),
    "timing": (
        lambda v: _require(v.lower() in ("auto", "events", "sync", "host"), v.lower()),
        "one of 'auto', 'events', 'sync' and 'host'",
    ),
    "device": (_device, "'cpu', 'cuda', 'cuda:N', an index or a torch.device of these"),
    "warmup_steps": (functools.partial(_whole, 0), "a whole number, 0 or more"),
    "trace_every": (
        lambda v: None if v == "auto" else _whole(1, v),
        "'auto' or a whole number, 1 or more",
    ),
    "run_dir": (lambda v: _require(v, Path(v).expanduser().absolute()), "the path of a folder"),
    "print_summary": _FLAG,
    "ui_url": (web_address, "the address of Jaeger's page, such as http://localhost:16686"),
    "exit_timeout": (_seconds, "seconds, 0 or more"),
    "handle_signals": _FLAG,
    "nvtx": _FLAG,
    "log_every": _POSITIVE,
    "stall_after": (lambda v: _require(_seconds(v), _seconds(v)), "seconds, more than 0"),
    "run_id": (
        lambda v: _require(re.fullmatch(r"\w[\w.-]{0,99}", str(v), re.ASCII), str(v)),
        "up to 100 letters, digits, dots, dashes and underscores",
    ),
    "trace_ranks": (_ranks, "how many of the first ranks, a list of ranks such as 0,8, or 'all'"),
    "data_parallel_size": _POSITIVE,
}
_OBJECTS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "exporter": (_having("export", "shutdown"), "a SpanExporter"),
    "tracer_provider": (_having("get_tracer", "force_flush"), "a TracerProvider of the SDK"),
    "clock": (
        lambda v: _require(type(v()) is int, v),
        "a function that returns monotonic nanoseconds as an int",
    ),
    "hooks": (_hooks, "a list of Hook instances"),
}


def checked(label: str, value: object, parse: Callable[[Any], T], allowed: str) -> T:
    try:
        return parse(value)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"{label} must be {allowed}, got {value!r}") from None


def variable(name: str) -> str | None:
    """An environment variable. As in OpenTelemetry, an empty one is not set."""
    return os.environ.get(name, "").strip() or None


def from_environment(skip: Iterable[str] = ()) -> dict[str, str]:
    """The plain settings that have a variable set, each checked under the variable's name."""
    found = {}
    for name, rule in _PLAIN.items():
        label = f"STEPTIME_{name.upper()}"
        if name not in skip and (value := variable(label)):
            checked(label, value, *rule)
            found[name] = value
    return found


def variables_as_defaults(function: Callable[P, T]) -> Callable[P, T]:
    """Passes each variable for which the caller gave no argument: an argument beats it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        given = {name for name, value in kwargs.items() if value is not None}
        if args and args[0] is not None:
            given.add("service_name")
        elif args:
            args = args[1:]  # type: ignore[assignment]
        if not disabled_by_environment():
            kwargs.update(from_environment(skip=given))
        return function(*args, **kwargs)

    return call


def make_settings(arguments: dict[str, Any]) -> Settings:
    rules = _PLAIN | _OBJECTS
    settings = Settings(
        **{
            name: checked(name, value, *rules[name])
            for name, value in arguments.items()
            if value is not None
        }
    )
    if settings.device == "cpu" and settings.timing in ("events", "sync"):
        raise ValueError(
            f"timing={settings.timing!r} needs a CUDA device, got device='cpu'. "
            "Use timing='auto' or 'host'."
        )
    for name in ("STEPTIME_DISABLED", "STEPTIME_STRICT"):
        checked(name, variable(name) or "0", *_FLAG)
    return settings
