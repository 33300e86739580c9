"""What the device contract runs on: the simulation on a fake clock, and PyTorch's own CUDA."""

import functools
import time

import torch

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


@functools.cache
def _cycles_per_s():
    """The spin kernel counts cycles, so it is calibrated at full clock speed."""
    rates = [1e9]
    for _ in range(4):
        torch.cuda.synchronize()
        began, cycles = time.perf_counter(), int(0.2 * rates[-1])
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        rates.append(cycles / (time.perf_counter() - began))
    return max(rates[2:])


class RealCuda:
    """The real PyTorch, on a GPU or on the stand-in runtime."""

    tolerance = 0.003
    host = staticmethod(time.sleep)
    item = staticmethod(torch.cuda.synchronize)

    def __init__(self):
        assert torch.cuda.is_available(), "these tests need a CUDA device, or the stand-in"
        self.settings = {"clock": time.perf_counter_ns}
        self._cycles_per_s = _cycles_per_s()
        self.tensor(0).to("cpu", non_blocking=True)  # a kernel's first launch may load it, and wait
        torch.cuda.synchronize()

    def launch(self, seconds):
        torch.cuda._sleep(int(seconds * self._cycles_per_s))

    def side_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())

    def graph_capture(self):
        return torch.cuda.graph(torch.cuda.CUDAGraph())

    def tensor(self, value):
        return torch.full((1,), float(value), device="cuda")
