"""Chooses and configures the official OTLP exporter, as the OTEL_* variables say."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter

from otel_steptime.export.outbox import Batching
from otel_steptime.settings import checked, variable, web_address

_TRACES_PATH = "/v1/traces"
_grpc_process: int | None = None


class ForkedGrpcError(RuntimeError):
    pass


@dataclass(frozen=True)
class Target:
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


def _positive(name: str, kind: Callable[[str], Any] = int) -> Any:
    def parse(text: str) -> Any:
        if not kind(text) > 0:
            raise ValueError
        return kind(text)

    value = variable(name)
    return value and checked(name, value, parse, "a number above 0")


def batching() -> Batching:
    delay_ms = _positive("OTEL_BSP_SCHEDULE_DELAY", float)
    given = {
        "queue_spans": _positive("OTEL_BSP_MAX_QUEUE_SIZE"),
        "batch_spans": _positive("OTEL_BSP_MAX_EXPORT_BATCH_SIZE"),
        "delay_s": delay_ms and delay_ms / 1000,
    }
    made = Batching(**{name: value for name, value in given.items() if value})
    return dataclasses.replace(made, batch_spans=min(made.batch_spans, made.queue_spans))


def target(endpoint: str | None) -> Target | None:
    """The exporter for `endpoint` or for the variables, or None where neither asks for one."""
    name, address = _otlp_variable("ENDPOINT")
    if endpoint is None:
        kinds = variable("OTEL_TRACES_EXPORTER")
        aliases = ("otlp", "none", "console", "otlp_proto_http", "otlp_proto_grpc")
        chosen = [
            _choice("OTEL_TRACES_EXPORTER", k.strip(), *aliases) for k in (kinds or "").split(",")
        ]
        if chosen == ["console"]:
            return Target(ConsoleSpanExporter(), "the console")
        if "none" in chosen or not (address or kinds):
            return None
    grpc = _choice(*_otlp_variable("PROTOCOL"), "http/protobuf", "grpc") == "grpc"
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


def _grpc(url: str, from_variable: str | None) -> Target:
    global _grpc_process
    if _grpc_process not in (None, os.getpid()):
        raise ForkedGrpcError(
            "gRPC cannot be used in a forked process, so its spans are not exported. "
            "Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
        )
    _grpc_process = os.getpid()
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
    timeout: float | None = _positive(_otlp_variable("TIMEOUT")[0], float)
    return timeout / 1000 if timeout and timeout >= 100 else timeout


def _shown(url: str) -> str:
    """Without the parts that may hold a secret."""
    parts = urlsplit(url)
    path = parts.path.removesuffix(_TRACES_PATH)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
