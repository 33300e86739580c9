"""Three things to run the device contract on: the simulation, the adapter over it, real CUDA."""

import contextlib
import time
from types import SimpleNamespace

import torch

from otel_steptime.record import cuda as adapter
from otel_steptime.testing import FakeClock, SimulatedDevice


class Simulated:
    tolerance = 1e-6

    def __init__(self):
        self.clock = FakeClock()
        self.gpu = SimulatedDevice(self.clock)
        self.settings = {"clock": self.clock, "device": self.gpu}
        self.host, self.launch, self.item = (
            self.clock.advance,
            self.gpu.launch,
            self.gpu.synchronize,
        )
        self.graph_capture = self.gpu.graph_capture

    def side_stream(self):
        return self.gpu.on_stream("side")


class FakeCuda(Simulated):
    """`torch.cuda` over two simulated devices. Calls create contexts where the real ones do."""

    def __init__(self, monkeypatch, job_on=0):
        super().__init__()
        self.gpus = [SimulatedDevice(self.clock, initialized=False) for _ in range(2)]
        self.gpu = self.gpus[job_on]
        self.settings = {"clock": self.clock}
        self.launch, self.item = self.gpu.launch, self.gpu.synchronize
        self.graph_capture = self.gpu.graph_capture
        self.ranges = []
        gpus, clock = self.gpus, self.clock

        def touch(index):
            gpu = gpus[getattr(index, "index", index) or 0]
            gpu.initialized = True
            return gpu

        class Event:
            def __init__(self, device=None, enable_timing=False):
                self.timing, self.gpu, self.inner = enable_timing, None, None

            def record(self, stream):
                if self.gpu not in (None, stream[0]):
                    raise RuntimeError("Event device does not match recording stream's device")
                self.gpu = stream[0]
                self.inner = self.gpu.record(stream[1], self.inner)

            def query(self):
                return self.inner is None or self.gpu.finished(self.inner)

            def elapsed_time(self, end):
                if not (self.timing and end.timing and self.inner and end.inner):
                    raise ValueError("Both events must be recorded, with enable_timing=True")
                return self.gpu.elapsed_ms(self.inner, end.inner)

        def current_device():
            assert any(gpu.initialized for gpu in gpus), "this call would initialize CUDA"
            return 0

        fakes = {
            "Event": Event,
            "is_initialized": lambda: any(gpu.initialized for gpu in gpus),
            "is_current_stream_capturing": self.gpu.capturing,
            "current_device": current_device,
            "device_count": lambda: len(gpus),
            "current_stream": lambda i=None: (touch(i), touch(i).stream(choose=False)),
            "synchronize": lambda i=None: touch(i).synchronize(),
            "nvtx": SimpleNamespace(
                range_start=lambda name: self.ranges.append(name) or len(self.ranges),
                range_end=lambda number: self.ranges.append(number),
            ),
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(torch, "Event", Event)
        monkeypatch.setattr(torch.accelerator, "current_stream", fakes["current_stream"])
        monkeypatch.setattr(
            torch._C, "_cuda_hasPrimaryContext", lambda i: gpus[i].initialized, raising=False
        )
        fake_time = SimpleNamespace(sleep=clock.advance, monotonic=lambda: clock() / 1e9)
        monkeypatch.setattr(adapter, "time", fake_time)

    def tensor(self, value):
        """A one-element CUDA tensor, whose host copy is garbage until the stream gets there."""
        gpu = self.gpu

        def to(device, non_blocking):
            assert (device, non_blocking) == ("cpu", True)
            copied = gpu.record(gpu.stream(choose=False), None)
            return SimpleNamespace(item=lambda: value if gpu.finished(copied) else -1)

        index = SimpleNamespace(index=self.gpus.index(gpu))
        detached = SimpleNamespace(to=to)
        tensor = type("Tensor", (SimpleNamespace,), {"is_cuda": True})
        return tensor(numel=lambda: 1, device=index, detach=lambda: detached)


class RealCuda:
    tolerance = 0.003
    host = staticmethod(time.sleep)
    item = staticmethod(torch.cuda.synchronize)

    def __init__(self):
        self.settings = {"clock": time.perf_counter_ns}
        self._marker = torch.zeros(1, device="cuda")
        self._cycles_per_s = 1e9
        for _ in range(3):  # the spin kernel counts cycles, so calibrate it at full clock speed
            torch.cuda.synchronize()
            began = time.perf_counter()
            self.launch(0.2)
            torch.cuda.synchronize()
            self._cycles_per_s *= 0.2 / (time.perf_counter() - began)

    def launch(self, seconds):
        if torch.cuda.is_current_stream_capturing():
            self._marker += 1
        else:
            torch.cuda._sleep(int(seconds * self._cycles_per_s))

    def side_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())

    @contextlib.contextmanager
    def graph_capture(self):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield

    def tensor(self, value):
        return self._marker.new_full((1,), value)
