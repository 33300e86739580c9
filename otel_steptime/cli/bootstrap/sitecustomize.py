"""Python imports this at start-up, because `steptime run` puts its folder on PYTHONPATH.

It loads the timer only when PyTorch is imported. So other Pythons start as fast as ever, and no
module that we load can hide a file beside the script.
"""

import atexit
import os
import sys


def _call(function: str) -> None:
    try:
        from otel_steptime.imports import own_imports

        with own_imports():
            from otel_steptime.cli import watched
    except ImportError:  # the command may use a Python that lacks us
        if function == "start":
            print(
                f"steptime: not timed, since {sys.executable} lacks otel-steptime.", file=sys.stderr
            )
        return
    getattr(watched, function)()


class _WaitForTorch:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch":
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(self)  # type: ignore[arg-type]
        _call("start")
        return find_spec(name)  # through the finder that `start` has added


_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]

# The environment's own sitecustomize, which this one hides.
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError:
    sys.modules["sitecustomize"] = _this

if "torch" in sys.modules:
    _call("start")
else:
    sys.meta_path.insert(0, _WaitForTorch())  # type: ignore[arg-type]
if os.environ.get("STEPTIME_MAIN_PROCESS") == str(os.getpid()):
    atexit.register(_call, "report_even_nothing")
