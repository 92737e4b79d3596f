"""Notes the batches that DataLoaders serve, and times their making, in workers too: the data is real."""

import dataclasses
import functools
import mmap
import os
import statistics
import time
import weakref
from collections.abc import Callable, Sized
from typing import Any

from torch.utils.data import dataloader

from .._native import process, tracer
from .._native.source import location
from .._patching.patches import Patches
from .batches import BatchServer

TIMES_KEPT = 32


def _clock() -> float:
    """Seconds, without those spent waiting for a core: the machine that trains will have more of them."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return time.perf_counter()
    try:
        return time.perf_counter() - int(os.read(descriptor, 256).split()[1]) / 1e9
    finally:
        os.close(descriptor)


class _BatchTimes:
    """The latest times of one dataset, in memory that forked workers share. A race only loses one of them."""

    def __init__(self) -> None:
        self._slots = memoryview(mmap.mmap(-1, 8 * (TIMES_KEPT + 1))).cast("d")  # the count comes last

    def add(self, seconds: float) -> None:
        count = int(self._slots[TIMES_KEPT])
        self._slots[count % TIMES_KEPT], self._slots[TIMES_KEPT] = seconds, count + 1

    def typical(self) -> float:
        """0 where no batch was timed, as in workers that are spawned."""
        return statistics.median_low([seconds for seconds in self._slots[:TIMES_KEPT] if seconds > 0] or [0.0])


@dataclasses.dataclass
class _Loader:
    times: _BatchTimes
    batches: BatchServer


class _TimedFetcher:
    def __init__(self, fetcher: Any, times: _BatchTimes) -> None:
        self._fetcher, self._times = fetcher, times

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def fetch(self, indices: Any) -> Any:
        began = _clock()
        batch = self._fetcher.fetch(indices)
        self._times.add(_clock() - began)
        return batch


def watch_data_loaders(patches: Patches, stop: Callable[[], None]) -> None:
    iterator_type = dataloader._BaseDataLoaderIter
    start, advance, next_index = iterator_type.__init__, iterator_type.__next__, iterator_type._next_index
    create_fetcher: Callable[..., Any] = dataloader._DatasetKind.create_fetcher
    by_loader: weakref.WeakKeyDictionary[Any, _Loader] = weakref.WeakKeyDictionary()
    by_iterator: weakref.WeakKeyDictionary[Any, _Loader] = weakref.WeakKeyDictionary()
    by_dataset: weakref.WeakValueDictionary[int, _BatchTimes] = weakref.WeakValueDictionary()

    @functools.wraps(start)
    def noted_start(iterator: Any, loader: Any) -> None:
        if loader not in by_loader:
            by_loader[loader] = _Loader(_BatchTimes(), BatchServer(loader, stop))
        by_iterator[iterator] = by_loader[loader]
        by_dataset[id(loader.dataset)] = by_loader[loader].times
        start(iterator, loader)

    def create_timed_fetcher(kind: Any, dataset: Any, *args: Any) -> Any:
        fetcher, times = create_fetcher(kind, dataset, *args), by_dataset.get(id(dataset))
        return fetcher if times is None else _TimedFetcher(fetcher, times)

    def noted_index(iterator: Any) -> Any:
        indices = next_index(iterator)
        if iterator in by_iterator and iterator._auto_collation and isinstance(indices, Sized):
            by_iterator[iterator].batches.samples = len(indices)
        return indices

    @functools.wraps(advance)
    def noted_advance(iterator: Any) -> Any:
        if (loader := by_iterator.get(iterator)) is None or not process.is_traced():
            return advance(iterator)
        tracer.set_loading_data(True)
        try:
            batch = loader.batches.serve(lambda: advance(iterator), iterator._num_yielded + 1)
        finally:
            tracer.set_loading_data(False)
        seconds, is_first = loader.times.typical(), iterator._num_yielded == 1
        tracer.note_batch(location(), iterator._num_workers, seconds, loader.batches.samples, is_first)
        return batch

    patches.set(iterator_type, "__init__", noted_start)
    patches.set(iterator_type, "_next_index", noted_index)
    patches.set(iterator_type, "__next__", noted_advance)
    patches.set(dataloader._DatasetKind, "create_fetcher", staticmethod(create_timed_fetcher))
