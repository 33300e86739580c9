"""Keeps a trial of `steptime try` from changing the user's files.

A write to a file that was there before goes to a copy in the trial's scratch folder. Whatever
cannot be redirected stops the trial before it happens. New files are listed in a journal, by which
the command removes them afterwards. This module loads as Python starts, so it imports little.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

from otel_steptime._util.patches import Patches
from otel_steptime._util.process import TRIAL

JOURNAL, REFUSAL, COPIES = "journal", "refusal", "copies"  # in the scratch folder
SET_UP, TRAINING = "set-up", "training"  # when a new file was made
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_APPEND
_CACHES = re.compile(r"^/(dev|proc|sys)/|/(__pycache__|\.triton|\.nv|torchinductor_[^/]*)(/|$)")
# In the user's cache folder. The rest of it is protected, since some jobs save checkpoints there.
_LIBRARY_CACHES = ("huggingface", "torch", "torch_extensions", "matplotlib")
# Functions that write a file in native code, unseen by Python: the place and name of their path.
_NATIVE_WRITERS = {
    "torch": {"save": (1, "f")},
    "torch.jit": {"save": (1, "f"), "RecursiveScriptModule.save": (1, "f")},
    "torch.export": {"save": (1, "f")},
    "torch.profiler": {"profile.export_chrome_trace": (1, "path")},
    "torch.autograd.profiler": {"profile.export_chrome_trace": (1, "path")},
    "torchvision.io.image": {"write_file": (0, "filename")},
    "torchaudio": {"save": (0, "uri")},
    "safetensors": {"serialize_file": (1, "filename")},
    "tokenizers": {"Tokenizer.save": (1, "path")},
    "cv2": {"imwrite": (0, "filename")},
    "pyarrow.parquet": {"write_table": (1, "where")},
    "pyarrow.feather": {"write_feather": (1, "dest")},
}
_BESIDE_A_DATABASE = ("-wal", "-shm", "-journal")  # SQLite makes these in native code
# Other programs are not under our protection, so a trial may start only those that change nothing.
_HARMLESS_COMMAND = re.compile(
    r"(\S*/)?(python[\d.]*|nvidia-smi|lscpu|uname|hostname|nproc|file|which|ldconfig|ldd|objdump"
    r"|([\w-]*-)?(gcc|g\+\+|c\+\+|cc|ld|clang\+*)[-\d]*|nvcc|ptxas|ninja|openssl|echo|clear|stty|cat"
    r"|ls|df|free|mkdir|git( -\S+( \S+)?)* (rev-parse|status|diff|log|describe|show|version))( |$)"
)


class FileGuard:
    """Installed in every Python process of a trial."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._phase = SET_UP
        self._open = io.open
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        free = scratch, *(os.path.join(cache, name) for name in _LIBRARY_CACHES)
        self._free = tuple(os.path.realpath(each) + os.sep for each in free)
        self._new: set[str] = set()

    def install(self) -> None:
        patches = Patches()
        for module in (builtins, io):
            patches.wrap(module, "open", self._redirecting_open)
        for name in ("replace", "rename"):
            patches.wrap(os, name, self._redirecting_move)
        for module_name, functions in _NATIVE_WRITERS.items():
            wrap = functools.partial(self._wrap_native_writers, patches, functions)
            patches.when_imported(module_name, wrap)
        patches.when_imported("h5py", lambda h5py: patches.wrap(h5py.File, "__init__", self._hdf5))
        patches.when_imported("torch", lambda torch: patches.wrap(torch, "from_file", self._mapped))
        sys.addaudithook(self._audit)

    def begin_training(self, open_files: list[str]) -> None:
        """New files are a run's output from now on, as are those that are still being written."""
        self._phase = TRAINING
        for path in filter(self._is_new, open_files):
            self._note_new(path, TRAINING)

    def refuse(self, what: str) -> None:
        """End the trial at once, so that not even a `finally` block of the script's runs."""
        with self._open(os.path.join(self._scratch, REFUSAL), "w", errors="replace") as file:
            file.write(what)
        time.sleep(5)  # the command ends us, along with every other process of the trial
        os._exit(1)

    # Which files are whose.

    def _resolve(self, path: object, folder_fd: int | None = None, *, link: bool = False) -> str:
        """Return the real path, or "" for a descriptor or a cache.

        With `link`, a last link stays one.
        """
        if not isinstance(path, str | bytes | os.PathLike):
            return ""
        name = os.fsdecode(path)
        if folder_fd not in (None, -1):
            name = os.path.join(os.readlink(f"/proc/self/fd/{folder_fd}"), name)
        folder, last = os.path.split(os.path.abspath(name))
        real = os.path.join(os.path.realpath(folder), last) if link else os.path.realpath(name)
        is_free = (real + os.sep).startswith(self._free) or _CACHES.search(real)
        return "" if is_free or name.startswith("/dev/std") else real

    def _is_new(self, path: str) -> bool:
        if path not in self._new:  # another process of the trial may have made it
            self._new |= {each for each, _ in read_journal(self._scratch)}
        return path in self._new

    def _was_there(self, path: str) -> bool:
        return bool(path) and os.path.lexists(path) and not self._is_new(path)

    def _note_new(self, path: str, phase: str | None = None) -> None:
        if path:
            self._new.add(path)
            with self._open(os.path.join(self._scratch, JOURNAL), "ab") as journal:
                journal.write(os.fsencode(f"{phase or self._phase} {path}\0"))

    def _copy_of(self, path: str) -> str:
        name = f"{zlib.crc32(os.fsencode(path)):08x}-{os.path.basename(path)}"
        return os.path.join(self._scratch, COPIES, name)

    def _for_writing(self, path: Any, *, keeps_content: bool = False) -> Any:
        """Return the path to write to in place of this one."""
        real = self._resolve(path)
        if not (self._was_there(real) and os.path.isfile(real)):
            return path
        copy = self._copy_of(real)
        if keeps_content and not os.path.exists(copy):
            shutil.copyfile(real, copy)
        return copy

    def _for_reading(self, path: Any) -> Any:
        """Return the trial's own copy of a file if it has written one, or else this path."""
        if not os.listdir(os.path.join(self._scratch, COPIES)) or not (real := self._resolve(path)):
            return path
        return self._copy_of(real) if os.path.exists(self._copy_of(real)) else path

    # Redirection.

    def _redirecting_open(self, original: Any) -> Callable[..., Any]:
        def redirected(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if set(mode) & set("wa+"):
                file = self._for_writing(file, keeps_content="w" not in mode)
            elif "x" not in mode:
                file = self._for_reading(file)
            return original(file, mode, *args, **kwargs)

        # Python 3.10's pathlib keeps these as class attributes, where a function would bind.
        return functools.partial(redirected)

    def _redirecting_move(self, original: Any) -> Callable[..., Any]:
        def redirected(src: Any, dst: Any, **kwargs: Any) -> Any:
            target = dst if kwargs else self._for_writing(dst)
            if target is dst or self._was_there(self._resolve(src, link=True)):
                return original(src, dst, **kwargs)
            shutil.copyfile(src, target)  # the scratch folder may be on another disk
            return os.remove(src)

        return functools.partial(redirected)

    def _wrap_native_writers(
        self, patches: Patches, functions: dict[str, tuple[int, str]], module: Any
    ) -> None:
        for name, (place, keyword) in functions.items():
            *classes, function = name.split(".")
            redirecting = functools.partial(self._native_writer, place, keyword)
            with contextlib.suppress(AttributeError):  # the installed version lacks this one
                patches.wrap(functools.reduce(getattr, classes, module), function, redirecting)

    def _native_writer(self, place: int, keyword: str, original: Any) -> Callable[..., Any]:
        def redirected(*args: Any, **kwargs: Any) -> Any:
            given = args[place] if len(args) > place else kwargs.get(keyword)
            target = self._for_writing(given)
            is_path = isinstance(target, str | os.PathLike)
            real = self._resolve(target if is_path else getattr(target, "name", None))
            if not self._was_there(real):
                self._note_new(real, TRAINING)  # it may be a checkpoint, whenever it is saved
            if len(args) > place:
                return original(*args[:place], target, *args[place + 1 :], **kwargs)
            return original(*args, **{**kwargs, keyword: target})

        return redirected

    def _hdf5(self, original: Any) -> Callable[..., Any]:
        def init(file: Any, name: Any, mode: str | None = "r", *args: Any, **kwargs: Any) -> None:
            if mode in ("w", "a", "r+"):
                name = self._for_writing(name, keeps_content=mode != "w")
                self._before_writing(self._resolve(name))
            original(file, name, mode, *args, **kwargs)

        return init

    def _mapped(self, original: Any) -> Callable[..., Any]:
        def from_file(filename: Any, shared: bool | None = None, *args: Any, **kwargs: Any) -> Any:
            if shared:
                self._before_writing(self._resolve(filename))
            return original(filename, shared, *args, **kwargs)

        return from_file

    # The last line of defence: Python tells us of each operation before it happens.

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITING and not args[2] & os.O_EXCL:
                self._before_writing(self._resolve(args[0]))
            elif args[2] & os.O_CREAT:
                self._before_making(self._resolve(args[0]))
        elif event == "os.truncate":
            self._before_writing(self._resolve(args[0]))
        elif event == "sqlite3.connect" and args[0] not in ("", ":memory:"):
            self._before_connecting(self._resolve(args[0]))
        elif event == "os.mkdir":
            self._before_making(self._resolve(args[0], args[2]))
        elif event in ("os.symlink", "os.link"):
            self._before_making(self._resolve(args[1], args[-1], link=True))
        elif event in ("os.remove", "os.rmdir"):
            self._before_removing(self._resolve(args[0], args[1], link=True))
        elif event == "os.rename":
            self._before_moving(
                self._resolve(args[0], args[2], link=True),
                self._resolve(args[1], args[3], link=True),
            )
        elif event in ("os.system", "subprocess.Popen"):
            self._before_starting(args[0] if event == "os.system" else args[1])

    def _before_making(self, path: str) -> None:
        if not os.path.lexists(path):
            self._note_new(path)

    def _before_writing(self, path: str) -> None:
        if self._was_there(path) and os.path.isfile(path):
            self.refuse(f"change {path}")
        self._before_making(path)

    def _before_connecting(self, database: str) -> None:
        self._before_writing(database)
        for suffix in _BESIDE_A_DATABASE if database else ():
            self._before_making(database + suffix)

    def _before_removing(self, path: str, verb: str = "delete") -> None:
        if self._was_there(path):
            self.refuse(f"{verb} {path}")

    def _before_moving(self, source: str, target: str) -> None:
        self._before_removing(source, "move")
        self._before_removing(target, "replace")
        for path, phase in read_journal(self._scratch):  # what is in a folder moves with it
            if source and target and (path + os.sep).startswith(source + os.sep):
                self._note_new(target + path.removeprefix(source), phase)
        self._note_new(target)

    def _before_starting(self, command: Any) -> None:
        words = [os.fsdecode(x) for x in (command if type(command) in (list, tuple) else [command])]
        is_shell = words[1:2] == ["-c"] and words[0].endswith("sh")
        if is_shell or len(words) == 1:
            text = re.sub(r"\d?>\s*(/dev/null|&\d)", "", words[-1])
            parts = re.split(r"[;&|\n`]+|\$\(", text) if ">" not in text else [">"]
        else:
            parts = [" ".join(words)]
        if not all(_HARMLESS_COMMAND.match(part.strip()) for part in parts if part.strip()):
            program = words[-1].split()[0] if is_shell else words[0].split()[0]
            self.refuse(f"run `{os.path.basename(program)}`, which could change any file")


@functools.cache
def guard_of_this_process() -> FileGuard:
    """Return this process's file guard, and install it at the first call."""
    guard = FileGuard(os.environ[TRIAL])
    guard.install()
    return guard


def read_journal(scratch: str) -> list[tuple[str, str]]:
    """Return each new path with the phase in which it was made, oldest first."""
    with io.FileIO(os.path.join(scratch, JOURNAL)) as journal:
        entries = os.fsdecode(journal.readall()).split("\0")[:-1]
    return [(path, phase) for phase, _, path in (entry.partition(" ") for entry in entries)]
