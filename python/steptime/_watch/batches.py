"""Reports the sizes of a DataLoader's batches to the watch, and serves the batches that the watch asks for."""

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from .._native import tracer
from .._native.tracer import Directive
from .samples import parts_of

DEEPEST = 5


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


def _size_of(batch: Any) -> int:
    """Texts count only where there are no arrays: beside those, they are names."""
    elements, characters = _amounts(batch)
    return elements or characters


def _copy_of(batch: Any) -> Any:
    """Since a script may change a batch, as by taking its labels out."""
    try:
        return copy.deepcopy(batch)
    except Exception:  # it holds a file, or a tensor with a history
        return batch


def _describe(loader: data.DataLoader[Any]) -> int:
    """Tells the watch of a new loader, and returns its number."""
    dataset = loader.dataset
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    length = 0
    with contextlib.suppress(Exception):  # the script itself may never ask
        length = len(loader)
    stacks = loader.collate_fn is data.default_collate and loader.batch_size is not None
    shuffles = isinstance(loader.sampler, data.RandomSampler) or getattr(loader.sampler, "shuffle", False)
    # Stacking samples that were drawn at random works only if all have one shape.
    has_one_size = stacks and (type(dataset) is data.TensorDataset or (shuffles and (loader.batch_size or 0) > 1))
    only_converts = loader.collate_fn in (data.default_collate, data.default_convert)
    is_in_memory = only_converts and type(dataset) in (data.TensorDataset, torch.Tensor, list, range)
    has_exact_length = not isinstance(dataset, data.IterableDataset)
    return int(tracer.add_loader(length, has_exact_length, not has_one_size, is_in_memory))


class BatchServer:
    """Stands between one loader and the script. `stop` ends the script."""

    def __init__(self, loader: data.DataLoader[Any], stop: Callable[[], None]) -> None:
        self.samples = 0  # in the latest batch; 0 where the data set makes its own batches
        self._loader = _describe(loader)
        self._stop = stop
        self._kept: dict[int, Any] = {}  # by size

    def serve(self, advance: Callable[[], Any], number: int) -> Any:
        """`advance` makes the loader's next batch, whose `number` counts from 1 in its epoch."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        while (directive := tracer.before_batch(self._loader, in_main_thread)) == Directive.READ_AHEAD:
            self._read_ahead(advance)
        if directive == Directive.STOP:
            self._stop()
        if directive == Directive.TRY_BATCH:
            self._drop_needless()
            return _copy_of(self._kept[tracer.size_to_try(self._loader)])
        return self._take(advance, number, keep=_copy_of)

    def _read_ahead(self, advance: Callable[[], Any]) -> None:
        try:
            self._take(advance, 0, keep=lambda batch: batch)
        except Exception:  # the epoch's end, or an error that the script would have met only later
            tracer.end_look(self._loader)

    def _take(self, advance: Callable[[], Any], number: int, keep: Callable[[Any], Any]) -> Any:
        try:
            batch = advance()
        except StopIteration:
            tracer.end_epoch(self._loader)
            raise
        size = _size_of(batch)
        tracer.add_batch(self._loader, size, self.samples, number)
        self._drop_needless()
        if size not in self._kept and tracer.needs_batch(self._loader, size):
            self._kept[size] = keep(batch)
        return batch

    def _drop_needless(self) -> None:
        self._kept = {size: batch for size, batch in self._kept.items() if tracer.needs_batch(self._loader, size)}
