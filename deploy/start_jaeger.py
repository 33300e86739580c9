"""Starts Jaeger with jaeger/config.yaml, prints its address, and stops it at Ctrl-C.

It uses Docker where an engine runs, else a `jaeger` on PATH, else builds one with Go. Given a
command, it runs that with its traces sent to Jaeger, and opens the page.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import webbrowser
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-steptime"
VERSION = "2.12.0"
MODULE = "github.com/jaegertracing/jaeger/cmd/jaeger"
MODULE_VERSION = "v1.75.0"  # the module's number for that release
PAGE_PACKAGE = "jaeger-query=1.31"
RELEASE = (
    "Jaeger's own release is one file with the page inside. Put its `jaeger` on PATH:\n"
    f"  https://github.com/jaegertracing/jaeger/releases/tag/{MODULE_VERSION}"
)
PORTS = {"JAEGER_UI_PORT": 16686, "JAEGER_GRPC_PORT": 4317, "JAEGER_HTTP_PORT": 4318}


def say(text):
    print(text, flush=True)


def docker_runs():
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        for command in (["docker", "info"], ["docker", "compose", "version"]):
            subprocess.run(command, check=True, capture_output=True, timeout=20)
        return True
    return False


def server_program():
    built = CACHE / f"jaeger-{VERSION}"
    if found := shutil.which("jaeger") or shutil.which(built):
        return found
    if not shutil.which("go"):
        sys.exit(f"Jaeger needs Docker, a `jaeger` on PATH, or Go to build it.\n{RELEASE}")
    say(f"Building Jaeger {VERSION} with Go, once. That takes about 8 minutes on two cores.")
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as module:
        for command in (
            ["mod", "init", "jaeger-build"],
            ["get", "-tool", f"{MODULE}@{MODULE_VERSION}"],
            ["build", "-o", "jaeger", MODULE],
        ):
            done = subprocess.run(["go", *command], cwd=module, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{done.stderr[-2000:]}\nThe build needs Go 1.24 or newer.\n{RELEASE}")
        Path(module, "jaeger").replace(built)
    return str(built)


def page_program():
    prefix = CACHE / "jaeger-query"
    if found := shutil.which("jaeger-query") or shutil.which(prefix / "bin/jaeger-query"):
        return found
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda:
        say("This Jaeger has no page. Installing conda-forge's jaeger-query to show one.")
        channel = ["--override-channels", "-c", "conda-forge"]
        if not subprocess.call([conda, "create", "-qyp", prefix, *channel, PAGE_PACKAGE]):
            return str(prefix / "bin/jaeger-query")
    sys.exit(f"This Jaeger has no page. Install micromamba or conda, to get one.\n{RELEASE}")


def free_port(port=0):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        return probe.getsockname()[1]


def spare_ports(count, taken):
    """Ports that differ: the system may hand out one that was just released."""
    found = set()
    while len(found) < count:
        found |= {free_port()} - set(taken)
    return found


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=5) as answer:
        return answer.read().decode()


def has_page(port):
    return 'id="jaeger-ui-root"' in get(port, "/") and "placeholder" not in get(port, "/").lower()


@contextlib.contextmanager
def serving(command, env, port, seconds=60):
    """Runs `command` until the block ends. The block begins once `port` answers queries."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, env={**os.environ, **env}, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + seconds
            while True:
                with contextlib.suppress(OSError):
                    get(port, "/api/services")
                    get(port, "/api/v3/services")  # which can answer 503 for a second longer
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{log.read()[-2000:]}\n{Path(command[0]).name} did not start.")
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()


def start(stack, ports, data):
    """Returns the processes that must stay alive."""
    page_port = ports["JAEGER_UI_PORT"]
    env = {name: str(port) for name, port in ports.items()}
    if docker_runs():
        say("Starting Jaeger with Docker.")
        compose = ["docker", "compose", "-f", str(HERE / "compose.yaml")]
        stack.callback(subprocess.call, [*compose, "down"])
        return [stack.enter_context(serving([*compose, "up"], env, page_port, seconds=600))]

    server = [server_program(), "--config", str(HERE / "jaeger/config.yaml")]
    env |= {"JAEGER_DATA": str(data), "OTEL_TRACES_SAMPLER": "always_off"}
    query_port, api_port, storage_port, grpc_port, admin_port = spare_ports(5, ports.values())
    env["JAEGER_QUERY_GRPC_PORT"] = str(query_port)
    with contextlib.ExitStack() as attempt:
        process = attempt.enter_context(serving(server, env, page_port))
        if has_page(page_port):
            stack.enter_context(attempt.pop_all())
            return [process]

    page = page_program()
    server += ["--config", str(HERE / "jaeger/separate-page.yaml")]
    env |= {"JAEGER_UI_PORT": str(api_port), "JAEGER_STORAGE_PORT": str(storage_port)}
    process = stack.enter_context(serving(server, env, api_port))
    command = [
        page,
        f"--grpc-storage.server=127.0.0.1:{storage_port}",
        f"--query.http-server.host-port=127.0.0.1:{page_port}",
        f"--query.grpc-server.host-port=127.0.0.1:{grpc_port}",
        f"--admin.http.host-port=127.0.0.1:{admin_port}",
    ]
    env = {"SPAN_STORAGE_TYPE": "grpc-plugin", "JAEGER_DISABLED": "true"}
    front = stack.enter_context(serving(command, env, page_port))
    if not has_page(page_port):
        sys.exit(f"{page} has no page either.\n{RELEASE}")
    return [process, front]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-only", action="store_true", help="get the programs, and stop")
    parser.add_argument("command", nargs="*", help="after --, a job to run")
    args = parser.parse_args()
    if args.build_only:
        return say(f"{server_program()}\n{page_program()}")
    ports = {name: int(os.environ.get(name) or port) for name, port in PORTS.items()}
    for name, port in ports.items():
        try:
            free_port(port)
        except OSError:
            sys.exit(f"Port {port} is in use. Stop what listens there, or set {name} to another.")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        processes = start(stack, ports, os.environ.get("JAEGER_DATA") or CACHE / "jaeger-data")
        page = f"http://localhost:{ports['JAEGER_UI_PORT']}"
        job = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://localhost:{ports['JAEGER_HTTP_PORT']}",
            "STEPTIME_UI_URL": page,
        }
        say(f"Jaeger is at {page}. For your job:")
        say("  export " + " ".join(f"{name}={value}" for name, value in job.items()))
        if args.command:
            if status := subprocess.call(args.command, env={**os.environ, **job}):
                sys.exit(status)
            service = os.environ.get("OTEL_SERVICE_NAME", "")
            if sys.stdout.isatty():
                webbrowser.open(f"{page}/search?service={service}&limit=200")
        say("Ctrl-C stops it. The traces are kept.")
        while all(process.poll() is None for process in processes):
            time.sleep(0.2)
        sys.exit("Jaeger has stopped.")


if __name__ == "__main__":
    main()
