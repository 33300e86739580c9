"""Follows a trial's training loader: its epochs, and in a data check the samples that it gives."""

from __future__ import annotations

import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from otel_steptime._util import torch_state
from otel_steptime._util.patches import Patches
from otel_steptime.cli.try_messages import DataCheck, LoaderFacts
from otel_steptime.record.batch_size import harmless_length

_VALUES_PER_SAMPLE = 512


class _Epoch:
    """One pass over a loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.began = time.perf_counter()
        self.first_wait_s = 0.0
        self.batches = 0
        self.samples: list[int] = []  # their checksums
        self.first_batch_size = 0
        self.dataset_state = _plain_attributes(loader.dataset)


class LoaderProbe:
    def __init__(self, short_epochs: int | None) -> None:
        self.epochs: list[_Epoch] = []  # those in which a backward pass has run
        self._short_epochs = short_epochs
        self._by_iterator = torch_state.weak_dictionary()
        self._latest: _Epoch | None = None  # that gave a batch
        self._first_indices = torch_state.weak_dictionary()  # by batch sampler

    def install(self, patches: Patches) -> None:
        patches.wrap(sys.modules["torch.utils.data"].DataLoader, "__iter__", self._starting)
        patches.wrap(torch_state.loader_iterator_class(), "__next__", self._fetching)
        if self._short_epochs:
            batch_sampler = sys.modules["torch.utils.data"].BatchSampler
            patches.wrap(batch_sampler, "__iter__", self._replaying_the_first_batch)

    def _replaying_the_first_batch(self, original: Any) -> Callable[[Any], Any]:
        """Begin each epoch with the same indices, to see whether their samples are random."""

        def indices_of(sampler: Any) -> Iterator[Any]:
            for at, indices in enumerate(original(sampler)):
                yield indices if at else self._first_indices.setdefault(sampler, indices)

        return indices_of

    def _starting(self, original: Any) -> Callable[[Any], Any]:
        def start(loader: Any) -> Any:
            epoch, iterator = _Epoch(loader), original(loader)
            self._by_iterator[getattr(iterator, "__wrapped__", iterator)] = epoch
            return iterator

        return start

    def _fetching(self, original: Any) -> Callable[[Any], Any]:
        def fetch(iterator: Any) -> Any:
            if (epoch := self._by_iterator.get(iterator)) is None:
                return original(iterator)
            if epoch.batches == self._short_epochs:
                raise StopIteration
            batch = original(iterator)
            if not epoch.batches:
                epoch.first_wait_s = time.perf_counter() - epoch.began
            epoch.batches += 1
            if self._short_epochs:
                epoch.samples += _checksums(batch)
                epoch.first_batch_size = epoch.first_batch_size or len(epoch.samples)
            self._latest = epoch
            return batch

        return fetch

    def note_backward_pass(self) -> None:
        if self._latest and self._latest not in self.epochs[-2:]:
            self.epochs.append(self._latest)

    def facts(self) -> LoaderFacts | None:
        if not self.epochs:
            return None
        loader = self.epochs[-1].loader
        is_stream = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
        batches = None if is_stream else harmless_length(loader)
        samples = None
        if batches is not None and loader.batch_size:
            samples = min(batches * loader.batch_size, len(loader.sampler))
        settings = loader.num_workers, loader.persistent_workers, loader.pin_memory
        return LoaderFacts(*settings, is_stream, batches, samples, self.epochs[0].first_wait_s)

    def data_check(self) -> DataCheck | None:
        if not self.epochs or not self.epochs[0].samples:
            return None
        first, second = self.epochs[0], self.epochs[1] if len(self.epochs) > 1 else None
        repeated_share = 1 - len(set(first.samples)) / len(first.samples)
        if second is None:
            return DataCheck(repeated_share, None, False, None)
        count = min(len(first.samples), len(second.samples))
        has_changed = second.loader is first.loader and second.dataset_state != first.dataset_state
        is_stale = has_changed and first.loader.persistent_workers
        size = first.first_batch_size
        was_replayed = second.loader is first.loader and self._has_replayed(first.loader)
        return DataCheck(
            repeated_share,
            repeats_epochs=first.samples[size:count] == second.samples[size:count],
            has_stale_workers=is_stale,
            is_random=first.samples[:size] != second.samples[:size] if was_replayed else None,
        )

    def _has_replayed(self, loader: Any) -> bool:
        return any(sampler is loader.batch_sampler for sampler in self._first_indices)


def _plain_attributes(dataset: Any, depth: int = 2) -> dict[str, object]:
    """Return the numbers and strings on a dataset and on those that it wraps, such as its epoch."""
    found: dict[str, object] = {}
    for name, value in getattr(dataset, "__dict__", {}).items():
        if type(value) in (int, float, str, bool):
            found[name] = value
        elif depth and not torch_state.is_tensor(value):
            found[name] = _plain_attributes(value, depth - 1)
    return found


def _checksums(batch: Any) -> list[int]:
    """Return a checksum for each sample, from some of its values in each of the batch's tensors."""
    tensors = [each for each in _tensors_in(batch) if each.ndim and each.numel()]
    sums = [0] * (len(tensors[0]) if tensors else 0)
    for tensor in tensors:
        if len(tensor) == len(sums):
            rows = tensor.detach().reshape(len(sums), -1)
            for at, row in enumerate(rows[:, :: rows.shape[1] // _VALUES_PER_SAMPLE + 1].tolist()):
                sums[at] = zlib.crc32(repr(row).encode(), sums[at])
    return sums


def _tensors_in(batch: Any) -> list[Any]:
    if torch_state.is_plain_tensor(batch):
        return [] if batch.is_sparse else [batch]
    parts = batch.values() if isinstance(batch, Mapping) else batch
    is_nest = isinstance(batch, Mapping | list | tuple)
    return [tensor for part in parts for tensor in _tensors_in(part)] if is_nest else []
