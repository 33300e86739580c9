"""Builds the stand-in CUDA runtime, and runs PyTorch on it. It needs Linux and a C++ compiler."""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("runtime.cpp")


def environment():
    """The variables under which a new process runs on the stand-in."""
    triton = importlib.util.find_spec("triton")  # it comes with PyTorch, and has CUDA's headers
    headers = Path(triton.origin).parent / "backends/nvidia/include"
    digest = hashlib.sha1(SOURCE.read_bytes() + (headers / "driver_types.h").read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-steptime"
    library = cache / f"standin-{digest.hexdigest()[:12]}" / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        built = library.with_suffix(f".{os.getpid()}")
        flags = ["-O2", "-shared", "-fPIC", "-std=c++17", f"-Wl,-soname,{library.name}"]
        subprocess.run(["c++", *flags, "-isystem", headers, "-o", built, SOURCE], check=True)
        built.replace(library)
    return {"LD_PRELOAD": str(library), "DISABLE_ADDMM_CUDA_LT": "1"}  # it has no cuBLASLt


def is_loaded():
    return hasattr(ctypes.CDLL(None), "standin_finish_all")


def set_kernel_seconds(seconds):
    ctypes.CDLL(None).standin_set_kernel_ns(ctypes.c_longlong(round(seconds * 1e9)))


def finish_all():
    ctypes.CDLL(None).standin_finish_all()
