"""Real OTLP receivers on loopback, which can also misbehave."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class Receiver:
    """`answer` is an HTTP status, "hang" or "trickle". `delay` slows a healthy answer."""

    def __init__(self):
        self.answer, self.delay = 200, 0
        self.spans, self.resources, self.headers, self.paths = [], [], [], []
        self.closed = threading.Event()

    def take(self, request):
        self.closed.wait(self.delay)
        for resource in request.resource_spans:
            self.resources.append(values(resource.resource.attributes))
            for scope in resource.scope_spans:
                self.spans += scope.spans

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
                if receiver.answer == "hang":
                    receiver.closed.wait()
                    return
                if receiver.answer == "trickle":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                    while not receiver.closed.wait(0.2):
                        self.wfile.write(b"x")
                    return
                if receiver.answer == 200:
                    if self.headers["Content-Encoding"] == "gzip":
                        body = gzip.decompress(body)
                    receiver.take(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(receiver.answer)
                self.send_header("Content-Length", "0")
                self.end_headers()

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
        if self.answer in ("hang", "trickle"):
            self.closed.wait()
        elif self.answer != 200:
            codes = {401: grpc.StatusCode.UNAUTHENTICATED, 503: grpc.StatusCode.UNAVAILABLE}
            context.abort(codes.get(self.answer, grpc.StatusCode.RESOURCE_EXHAUSTED), "no")
        else:
            self.take(request)
        return messages.ExportTraceServiceResponse()

    def stop(self):
        self._server.stop(0).wait()
