"""What each timing mode costs a launch-bound and a compute-bound job. Needs a CUDA device."""

import sys
import time

import torch

import otel_steptime as st

JOBS = {"launch-bound": (64, 100, 200), "compute-bound": (4096, 8, 40)}  # width, layers, steps


def seconds(model, batch, steps, timing):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    st.setup(timing=timing or "host", print_summary=False)
    if timing is None:
        st.shutdown()  # sections do nothing from here on
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in st.steps(range(steps)):
        with st.section("forward"):
            loss = model(batch).sum()
        with st.section("backward"):
            loss.backward()
        with st.section("optimizer"):
            optimizer.step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


if not torch.cuda.is_available():
    print("GPU jobs: not run, because there is no CUDA device")
    sys.exit()
for name, (width, layers, steps) in JOBS.items():
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))).cuda()
    batch = torch.randn(width, width, device="cuda")
    best = dict.fromkeys((None, "events", "sync"), float("inf"))
    for _ in range(7):
        for timing in best:
            best[timing] = min(best[timing], seconds(model, batch, steps, timing))
    costs = ", ".join(f"{mode} {best[mode] / best[None] - 1:+.2%}" for mode in ("events", "sync"))
    print(f"{name} on {torch.cuda.get_device_name()}: {costs}")
