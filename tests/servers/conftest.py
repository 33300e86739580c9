"""Real servers, started from the files in deploy/. A missing program fails, and never skips."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import urllib.parse

import pytest

from deploy import start_jaeger
from tests.support import ROOT, eventually, finish, free_port, launch


class Jaeger:
    def __init__(self, data):
        self.ui, self.grpc, self.http = free_port(), free_port(), free_port()
        ports = {"UI": self.ui, "GRPC": self.grpc, "HTTP": self.http, "QUERY_GRPC": free_port()}
        self.env = {f"JAEGER_{name}_PORT": str(port) for name, port in ports.items()}
        self.env |= {"JAEGER_DATA": str(data), "OTEL_TRACES_SAMPLER": "always_off"}
        self.endpoint = f"http://127.0.0.1:{self.http}"

    @contextlib.contextmanager
    def bare(self, *options):
        """The server alone, with no page."""
        command = [start_jaeger.server_program(), "--config", ROOT / "deploy/jaeger/config.yaml"]
        with start_jaeger.serving([*command, *options], self.env, self.ui) as process:
            eventually(lambda: listens(self.http) and listens(self.grpc))
            yield process

    def traces(self, service, tags=None, **query):
        query |= {"service": service, "limit": 2000, "tags": json.dumps(tags or {})}
        path = f"/api/traces?{urllib.parse.urlencode(query)}"
        return json.loads(start_jaeger.get(self.ui, path))["data"] or []

    def wait_for(self, service, spans):
        """The service's traces, once they hold this many spans."""

        def complete():
            try:
                traces = self.traces(service)
            except TimeoutError:
                return None
            return traces if sum(len(trace["spans"]) for trace in traces) >= spans else None

        return eventually(complete)


@pytest.fixture(scope="session")
def jaeger(tmp_path_factory):
    """Started as `make jaeger` starts it, and stopped as Ctrl-C stops it."""
    jaeger = Jaeger(tmp_path_factory.mktemp("jaeger"))
    # Docker would keep its traces in the volume that the developer's own Jaeger uses.
    env = jaeger.env | {"DOCKER_HOST": f"unix://{jaeger.env['JAEGER_DATA']}/no-engine"}
    process = launch(ROOT / "deploy/start_jaeger.py", env=env)
    try:
        assert any(f"localhost:{jaeger.ui}" in line for line in process.stdout), (
            process.stderr.read()
        )
        yield jaeger
    finally:
        process.send_signal(signal.SIGINT)
        finish(process)
    for port in (jaeger.ui, jaeger.http):
        start_jaeger.free_port(port)


@pytest.fixture
def own_jaeger(tmp_path):
    return Jaeger(tmp_path)


@pytest.fixture
def collector():
    """Runs the collector's configuration on Jaeger's program, which is built on the Collector."""

    def start(**backend):
        ports = {"http/protobuf": free_port(), "grpc": free_port()}
        env = {"COLLECTOR_HTTP_PORT": ports["http/protobuf"], "COLLECTOR_GRPC_PORT": ports["grpc"]}
        env["COLLECTOR_METRICS_PORT"] = free_port()
        env = {**os.environ, **{name: str(value) for name, value in (env | backend).items()}}
        command = [start_jaeger.server_program(), "--config", ROOT / "deploy/collector/config.yaml"]
        process = stack.enter_context(subprocess.Popen(command, env=env))
        stack.callback(process.kill)
        for port in ports.values():
            eventually(lambda port=port: process.poll() is not None or listens(port))
        assert process.poll() is None
        return ports

    with contextlib.ExitStack() as stack:
        yield start


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1200, "height": 560}) as context:
        yield context.new_page()


@pytest.fixture
def picture(tmp_path):
    """Where a screenshot goes. With UPDATE_PICTURES=1, that is the docs."""
    return lambda name: (ROOT / "docs" if os.environ.get("UPDATE_PICTURES") else tmp_path) / name
