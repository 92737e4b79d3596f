"""The sizes of a DataLoader's batches, and a look through those that it has yet to serve."""

import contextlib
import copy
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import data

from ._samples import parts_of

DEEPEST = 5
SECONDS_WHILE_ALIKE = 0.4
SECONDS_WHERE_THEY_DIFFER = 4
PATIENCE_TO_FINISH = 3  # times the budget, for a loader whose end is that near
SIZE_CLASS = 1.25  # one batch is kept for each factor of this in size
MEAN_TOLERANCE = 0.03


class Trial(NamedTuple):
    """A batch to run steps on. It stands for `share` batches that were only looked at, for each that was served."""

    batch: Any
    share: float = 0


def _amounts(value: Any, depth: int = 0) -> tuple[int, int]:
    """The elements in its arrays, and the characters in its texts once they are padded to one length."""
    if isinstance(value, torch.Tensor):
        return value.numel(), 0
    if isinstance(value, str):
        return 0, len(value)
    if isinstance(value, int | float) or value is None or depth == DEEPEST:
        return 0, 0
    if isinstance(getattr(value, "size", None), int):  # NumPy's
        return value.size, 0
    parts = parts_of(value) or list(getattr(value, "__dict__", {}).values())
    if isinstance(value, list) and parts and isinstance(parts[0], int | float):
        return 0, len(parts)  # token ids that are still to be padded
    amounts = [_amounts(part, depth + 1) for part in parts] or [(0, 0)]
    elements, characters = zip(*amounts, strict=True)
    return sum(elements), max(characters) * len(parts) if isinstance(value, list | tuple) else sum(characters)


def size_of(batch: Any) -> int:
    """Texts count only where there are no arrays: beside those, they are names."""
    elements, characters = _amounts(batch)
    return elements or characters


def copy_of(batch: Any) -> Any:
    """Since a script may change a batch, as by taking its labels out."""
    try:
        return copy.deepcopy(batch)
    except Exception:  # it holds a file, or a tensor with a history
        return batch


def _has_one_size(loader: data.DataLoader[Any]) -> bool:
    """Stacking samples that were drawn at random works only if all have one shape."""
    dataset = loader.dataset
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    if loader.collate_fn is not data.default_collate or loader.batch_size is None:
        return False
    shuffles = isinstance(loader.sampler, data.RandomSampler) or getattr(loader.sampler, "shuffle", False)
    return type(dataset) is data.TensorDataset or (shuffles and loader.batch_size > 1)


class BatchSizes:
    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.may_differ = not _has_one_size(loader)
        self.served: list[int] = []
        self.ahead: list[int] = []
        self.complete = False  # an epoch has been seen to its end
        # The largest served, if that was before the first update: by a pass for statistics, say, or with no optimizer
        # state yet beside it.
        self._untried: list[tuple[int, Any]] = []
        self._most = 0
        self._last_of_epochs: set[int] = set()
        self._length = math.inf
        self._has_exact_length = not isinstance(loader.dataset, data.IterableDataset)
        with contextlib.suppress(Exception):  # the script itself may never ask
            self._length = len(loader)

    def note_served(self, batch: Any, number: int, has_updated: bool) -> None:
        """`number` counts from 1 in its epoch. Some trainers ask for no batch beyond a loader's length."""
        self.served.append(size := size_of(batch))
        if number == self._length and self._has_exact_length:
            self.end_epoch()
        if has_updated and size >= self._most:
            self._untried = []
        elif size > self._most:
            self._untried = [(size, copy_of(batch))]
        self._most = max(self._most, size)

    @property
    def has_untried(self) -> bool:
        return bool(self._untried) and self.differ

    def end_epoch(self) -> None:
        self.complete = True
        self._last_of_epochs.add(len(self.served) + len(self.ahead) - 1)

    @property
    def differ(self) -> bool:
        """An epoch's last batch may be short."""
        sizes = self.served + self.ahead
        usual = [size for index, size in enumerate(sizes) if index not in self._last_of_epochs]
        return bool(usual) and min(usual) < max(sizes)

    def look_ahead(
        self, advance: Callable[[], Any], seconds: float | None, on_batch: Callable[[], None]
    ) -> list[Trial]:
        """Uses up the iterator, within the time. The largest batch comes last among those returned."""
        kept: dict[int, tuple[int, Any]] = {}
        differ, began = self.differ, time.monotonic()
        while not self.complete and not (
            self.ahead and self._is_out_of_time(time.monotonic() - began, seconds, differ)
        ):
            try:
                batch = advance()
            except StopIteration:
                self.end_epoch()
                break
            except Exception:  # the script would have met it too, but only later
                if not self.ahead:
                    raise
                break
            self.ahead.append(size := size_of(batch))
            differ = differ or size != self.served[-1]
            size_class = int(math.log(size + 1, SIZE_CLASS))
            if size_class not in kept or size > kept[size_class][0]:
                kept[size_class] = size, batch
            on_batch()
        trials = self._trials(sorted(kept.values(), key=lambda entry: entry[0])) if kept else []
        if self.has_untried and self._most > max(self.ahead, default=0):
            trials.append(Trial(self._untried[0][1]))
        self._untried = []
        return trials

    def _is_out_of_time(self, spent: float, seconds: float | None, differ: bool) -> bool:
        each = spent / len(self.ahead)
        if seconds is not None:
            return spent + each > seconds
        budget = SECONDS_WHERE_THEY_DIFFER if differ else SECONDS_WHILE_ALIKE
        return spent + each > budget and each * (self._length - len(self.served)) > PATIENCE_TO_FINISH * budget

    def _trials(self, kept: list[tuple[int, Any]]) -> list[Trial]:
        """Where the served batches have another mean size, the two on either side of the mean stand for the rest."""
        shares = {len(kept) - 1: 0.0}
        served_mean, mean = sum(self.served) / len(self.served), sum(self.ahead) / len(self.ahead)
        share = len(self.ahead) / len(self.served)
        if abs(mean - served_mean) * share / (1 + share) > MEAN_TOLERANCE * served_mean:
            upper = next(index for index, (size, _) in enumerate(kept) if size >= mean)
            lower = max(upper - 1, 0)
            up = (mean - kept[lower][0]) / (kept[upper][0] - kept[lower][0]) if upper > lower else 1
            shares |= {lower: share * (1 - up), upper: share * up}
        return [Trial(kept[index][1], shares[index]) for index in sorted(shares)]
