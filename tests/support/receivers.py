"""Real OTLP receivers on loopback, which can also misbehave."""

import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class Receiver:
    """`answer` is an HTTP status, "hang" or "trickle". `delay` slows a healthy answer."""

    def __init__(self):
        self.answer, self.delay = 200, 0
        self.spans, self.resources, self.headers, self.paths = [], [], [], []
        self.times = []  # of each request
        self.answer_headers, self.body = {}, None  # over HTTP
        self.retry_after_s = None
        self.rejects = None  # how many spans of each request, and why
        self.refuses = None  # the name of a span that makes a whole request invalid
        self.closed = threading.Event()

    def take(self, request):
        """Returns the response, or None where the request is invalid."""
        self.closed.wait(self.delay)
        scopes = [scope for resource in request.resource_spans for scope in resource.scope_spans]
        if any(span.name == self.refuses for scope in scopes for span in scope.spans):
            return None
        for resource in request.resource_spans:
            self.resources.append(values(resource.resource.attributes))
            for scope in resource.scope_spans:
                self.spans += scope.spans
        count, why = self.rejects or (0, "")
        partial = {"rejected_spans": count, "error_message": why() if callable(why) else why}
        return messages.ExportTraceServiceResponse(partial_success=partial if count else None)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    @property
    def env(self):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.stop()


class HttpReceiver(Receiver):
    protocol = "http/protobuf"

    def __init__(self, tls=None):
        super().__init__()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.headers.append({k.lower(): v for k, v in self.headers.items()})
                receiver.paths.append(self.path)
                status, reply = receiver.answer, b""
                receiver.times.append(time.monotonic())
                if receiver.answer == "hang":
                    receiver.closed.wait()
                    return
                if receiver.answer == "trickle":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                    while not receiver.closed.wait(0.2):
                        self.wfile.write(b"x")
                    return
                if status == 200 and not self.path.endswith("metrics"):
                    if self.headers["Content-Encoding"] == "gzip":
                        body = gzip.decompress(body)
                    response = receiver.take(messages.ExportTraceServiceRequest.FromString(body))
                    status, reply = (200, response.SerializeToString()) if response else (400, b"")
                reply = reply if receiver.body is None else receiver.body
                self.send_response(status)
                wait = {"Retry-After": receiver.retry_after_s} if receiver.retry_after_s else {}
                headers = {"Content-Length": len(reply), **wait, **receiver.answer_headers}
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class GrpcReceiver(Receiver, service.TraceServiceServicer):
    protocol = "grpc"

    def __init__(self):
        super().__init__()
        self._server = grpc.server(ThreadPoolExecutor(4))
        service.add_TraceServiceServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def Export(self, request, context):  # noqa: N802
        self.headers.append(dict(context.invocation_metadata()))
        answer = self.answer
        self.times.append(time.monotonic())
        if answer in ("hang", "trickle"):
            self.closed.wait()
            return messages.ExportTraceServiceResponse()
        if answer != 200:
            if self.retry_after_s:
                wait = RetryInfo(retry_delay={"seconds": self.retry_after_s}).SerializeToString()
                context.set_trailing_metadata([("google.rpc.retryinfo-bin", wait)])
            codes = {401: grpc.StatusCode.UNAUTHENTICATED, 503: grpc.StatusCode.UNAVAILABLE}
            context.abort(codes.get(answer, grpc.StatusCode.RESOURCE_EXHAUSTED), "no")
        return self.take(request) or context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no")

    def stop(self):
        self._server.stop(0).wait()
