"""Python imports this at start-up, because `steptime run` puts its folder on PYTHONPATH."""

import contextlib
import importlib
import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]

# The environment's own sitecustomize, which this one hides.
_this = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ImportError:
    sys.modules["sitecustomize"] = _this

with contextlib.suppress(ImportError):  # the script may launch a Python that lacks us
    importlib.import_module("otel_steptime.cli.script").start()
