"""`python -m tests.gpu`: the tests and measurements on CUDA, in eight minutes at most.

It needs only PyTorch, pytest and OpenTelemetry's SDK, and installs nothing.
"""

import subprocess
import sys
import time

import torch

from tests import standin

LIMIT_S = 470

if not torch.cuda.is_available():
    sys.exit("PyTorch sees no CUDA device. `make test-standin` runs this on a stand-in for one.")
marks = "gpu or standin" if standin.is_loaded() else "gpu"
deadline, failed = time.monotonic() + LIMIT_S, False
for arguments in (["pytest", "-q", "-m", marks, "tests/gpu"], ["tests.gpu.measure"]):
    try:
        command = [sys.executable, "-m", *arguments]
        failed |= subprocess.call(command, timeout=deadline - time.monotonic()) != 0
    except subprocess.TimeoutExpired:
        sys.exit(f"{arguments[0]} was stopped: the limit is {LIMIT_S} s in all.")
sys.exit(failed)
