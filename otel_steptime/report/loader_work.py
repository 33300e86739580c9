"""Names the kind of work that a dataset spends its time on, and says how that gets cheaper."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from otel_steptime.aggregate.totals import Totals

LOADER_PROFILE = "loader_profile"  # the name of the monitor that profiles one batch
_LARGE = 0.3  # of a batch's time


class _Work(NamedTuple):
    pattern: str  # for the names of the library's functions, from the outermost to the slowest
    name: str
    advice: str


_KINDS = (
    _Work(
        r"PIL\.\S*(ImageFile\.|Decoder)|Decoder\.decode|\bim(read|decode)\b|decode_(image|jpeg|png)",
        "Decoding images",
        "Decode the files once, to a raw format or to the size that you train on. "
        "For JPEG files, `Image.draft()` decodes at a smaller size.",
    ),
    _Work(
        r"(?i)resampl|resize|interpolate|zoom",
        "Resizing or resampling",
        "If it gives the same result in every epoch, do it once and save the result. "
        "Otherwise crop first, so that there is less to resize.",
    ),
    _Work(
        r"torchaudio|soundfile|librosa|audioread|\bav\.|torchcodec|decord|\bwave\.",
        "Decoding audio or video",
        "Read only the part that you use, or compute the features once and save them.",
    ),
    _Work(
        r"(?i)tokeniz|sentencepiece|tiktoken",
        "Tokenizing",
        "Tokenize the data once before training, in batches and with a fast tokenizer.",
    ),
    _Work(
        r"zlib|gzip|bz2|lzma|zipfile|tarfile|NpzFile|Decompress",
        "Decompressing",
        'Unpack the data once. An uncompressed `.npy` file can be opened with `mmap_mode="r"`.',
    ),
    _Work(
        r"h5py|zarr|netCDF|lmdb|sqlite",
        "Reading the data file",
        "Open the file once in each worker, and store it in chunks of one sample.",
    ),
    _Work(
        r"(?i)\bjson\b|pickle|yaml|csv|loadtxt|genfromtxt|serialization\.load|npyio\S*load|\bxml",
        "Reading and parsing files",
        "Read them once and keep the arrays, or store them in a form that can be memory-mapped.",
    ),
    _Work(
        r"\bpandas\.",
        "Indexing pandas",
        "Take the columns out of pandas once, as arrays.",
    ),
    _Work(
        r"\bdatasets\.|pyarrow",
        "Converting rows from Arrow",
        'Index by row and not by column, and use `with_format("torch")`.',
    ),
    _Work(r"copy\.deepcopy", "Copying with deepcopy", "Copy only what is changed."),
    _Work(
        r"\b(torch|numpy)\.(tensor|as_tensor|array|asarray)$",
        "Converting data to arrays",
        "Convert the data to one array once, and index that.",
    ),
)


class LoaderWork(NamedTuple):
    """What takes a large share of the loader's time."""

    evidence: str
    advice: str  # empty where we know of no way to make it cheaper


def slowest_work(loop: str, totals: Totals, batch_ns: float) -> LoaderWork | None:
    """Return the largest work in a loader whose batches usually take `batch_ns`, if it is large."""
    profile = totals.monitors.get(LOADER_PROFILE, {}).get(loop)
    if not profile:
        return None
    calls: dict[str, float] = profile["calls"]
    if bounds_ns := profile["time_bounds_ns"]:
        # A profile cannot tell very short calls from its own cost, so it may have missed time.
        least_ns, most_ns = bounds_ns
        scale = least_ns / min(max(batch_ns, least_ns), most_ns)
        calls = {names: share * scale for names, share in calls.items()}
    shares = dict.fromkeys(_KINDS, 0.0)
    for names, share in calls.items():
        if kind := next((kind for kind in _KINDS if re.search(kind.pattern, names)), None):
            shares[kind] += share
    kind = max(shares, key=shares.__getitem__)
    if shares[kind] >= _LARGE:
        return LoaderWork(f"{kind.name} takes {shares[kind]:.0%} of the loading.", kind.advice)
    if wide := profile["double_precision_in"]:
        return LoaderWork(
            f"`{wide}` works in float64, though the batch has no such numbers.",
            "Keep the arrays in float32 from the start, constants and random numbers too.",
        )
    by_outermost: defaultdict[str, float] = defaultdict(float)
    for names, share in calls.items():
        by_outermost[names.split()[0]] += share
    name = max(by_outermost, key=by_outermost.__getitem__, default="")
    if by_outermost[name] < _LARGE:
        return None
    return LoaderWork(f"`{name}` takes {by_outermost[name]:.0%} of the loading.", "")
