"""Chooses and configures the official OTLP exporter, as the OTEL_* variables say."""

from __future__ import annotations

import math
import os
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter

from otel_steptime.diagnostics import warn
from otel_steptime.process import process
from otel_steptime.settings import checked, variable, web_address
from otel_steptime.sinks.outbox import Batching

_TRACES_PATH = "/v1/traces"


class Target(NamedTuple):
    exporter: SpanExporter
    name: str


def _otlp_variable(suffix: str) -> tuple[str, str | None]:
    """The variable for traces where it is set, else the general one."""
    name = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
    if not variable(name):
        name = f"OTEL_EXPORTER_OTLP_{suffix}"
    return name, variable(name)


def _choice(name: str, value: str | None, *allowed: str) -> str:
    words = "one of " + ", ".join(map(repr, allowed))
    return checked(name, value or allowed[0], lambda v: allowed[allowed.index(v.lower())], words)


def _number(name: str, least: int) -> int | None:
    def parse(text: str) -> int:
        if not least <= float(text) < 2**63:
            raise ValueError
        return math.ceil(float(text))

    value = variable(name)
    return None if value is None else checked(name, value, parse, f"a number, {least} or more")


def batching() -> Batching:
    queue = _number("OTEL_BSP_MAX_QUEUE_SIZE", 1) or Batching.queue_spans
    batch = _number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 1) or Batching.batch_spans
    delay_ms = _number("OTEL_BSP_SCHEDULE_DELAY", 0)
    delay_s = Batching.delay_s if delay_ms is None else max(delay_ms, 10) / 1000
    return Batching(queue, min(batch, queue), delay_s)


def targets(endpoint: str | None) -> list[Target]:
    """The exporters for `endpoint`, or else for the variables. There may be none."""
    asked = "otlp" if endpoint or _otlp_variable("ENDPOINT")[1] else "none"
    asked = asked if endpoint else variable("OTEL_TRACES_EXPORTER") or asked
    allowed = ("none", "otlp", "console", "otlp_proto_http", "otlp_proto_grpc")
    kinds = [_choice("OTEL_TRACES_EXPORTER", kind.strip(), *allowed) for kind in asked.split(",")]
    found = [
        Target(ConsoleSpanExporter(), "the console") if kind == "console" else _otlp(endpoint, kind)
        for kind in dict.fromkeys(kinds)
        if kind != "none"
    ]
    return list(filter(None, found))


def _otlp(endpoint: str | None, kind: str) -> Target | None:
    name, address = _otlp_variable("ENDPOINT")
    if kind == "otlp":
        kind = _choice(*_otlp_variable("PROTOCOL"), "http/protobuf", "grpc")
    grpc = kind.endswith("grpc")
    _choice(*_otlp_variable("COMPRESSION"), "none", "gzip", "deflate")
    for suffix in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        label, path = _otlp_variable(suffix)
        if path and not os.access(path, os.R_OK):
            raise ValueError(f"{label} must be a file that can be read, got {path!r}")
    address = address or f"http://localhost:{4317 if grpc else 4318}"
    url = endpoint or checked(name, address, web_address, "an address such as http://host:4318")
    if grpc:
        return _grpc(url, from_variable=None if endpoint else address)
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    # The specification: the variable for traces is the whole address, the general one a base.
    if endpoint or "TRACES" not in name:
        path = path if path.endswith(_TRACES_PATH) else path + _TRACES_PATH
        url = parts._replace(path=path).geturl()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    certificate = _otlp_variable("CERTIFICATE")[1]
    session = _trusting(certificate) if certificate else None
    return Target(OTLPSpanExporter(url, timeout=_timeout_s(), session=session), _shown(url))


def _trusting(certificate: str) -> Any:
    """A session in which `certificate` beats REQUESTS_CA_BUNDLE, which many clusters set."""
    import requests

    class Session(requests.Session):
        def send(self, request: Any, **options: Any) -> Any:
            return super().send(request, **{**options, "verify": certificate})

    return Session()


def _grpc(url: str, from_variable: str | None) -> Target | None:
    if process.grpc_pid not in (None, os.getpid()):
        warn(
            "gRPC cannot be used in a forked process, so its spans are not exported. "
            "Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
        )
        return None
    process.grpc_pid = os.getpid()
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    parts = urlsplit(url)
    insecure = parts.scheme == "http"
    if from_variable and "://" not in from_variable:  # then the specification asks for TLS
        insecure = (_otlp_variable("INSECURE")[1] or "").lower() == "true"
    url = f"{'http' if insecure else 'https'}://{parts.netloc}"
    exporter = OTLPSpanExporter(endpoint=url, insecure=insecure, timeout=_timeout_s())
    return Target(exporter, f"{_shown(url)} (gRPC)")


def _timeout_s() -> float | None:
    # The specification says milliseconds, and the Python exporters read seconds. No one means a
    # limit under 100 ms, so both habits work.
    timeout = _number(_otlp_variable("TIMEOUT")[0], 0)
    if timeout == 0:  # no limit
        return 86_400
    return timeout / 1000 if timeout and timeout >= 100 else timeout


def _shown(url: str) -> str:
    """Without the parts that may hold a secret."""
    parts = urlsplit(url)
    path = parts.path.removesuffix(_TRACES_PATH)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
