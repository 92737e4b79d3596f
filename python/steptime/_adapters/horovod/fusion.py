"""Horovod's background thread: once a cycle, it packs the tensors that wait into its fusion buffer and reduces them."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._kernels.described import launch_sweep
from ..._native import tracer
from ..._native.core import InputError
from ..._native.source import location

DEFAULT_THRESHOLD_BYTES = 128 << 20
DEFAULT_CYCLE_MS = 1
LAUNCHES_PER_MS = 50  # assumed of the host in a backward pass; a trace has no clock by which to end a cycle


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name, str(default))
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise InputError(f"{name} must be a number, 0 or more, not {text!r}")
    return value


@dataclasses.dataclass(eq=False)
class Handle:
    output: torch.Tensor
    turn: int | None = None  # its place among the collectives issued; None while it waits for its cycle


@dataclasses.dataclass
class _Batch:
    """Tensors of one type and one reduction."""

    op: Any
    factors: tuple[float, float]  # before and after
    handles: list[Handle] = dataclasses.field(default_factory=list)
    nbytes: int = 0
    ready: torch.Event | None = None


class Queue:
    def __init__(self) -> None:
        self._threshold = int(_setting("HOROVOD_FUSION_THRESHOLD", DEFAULT_THRESHOLD_BYTES))
        self._cycle_launches = _setting("HOROVOD_CYCLE_TIME", DEFAULT_CYCLE_MS) * LAUNCHES_PER_MS
        self._blocks_host = not _setting("HOROVOD_ENABLE_ASYNC_COMPLETION", 0)
        self._batches: dict[object, _Batch] = {}
        self._cycle_began = self._issued = self._awaited = 0
        self._stream: torch.cuda.Stream | None = None
        self._buffer: torch.Tensor | None = None

    def reduce(self, tensor: torch.Tensor, op: Any, factors: tuple[float, float]) -> Handle:
        """In place."""
        if not tensor.is_cuda:
            dist.all_reduce(tensor, op)
            return Handle(tensor if math.prod(factors) == 1 else tensor.copy_(tensor * math.prod(factors)), turn=0)
        if tracer.launches() - self._cycle_began >= self._cycle_launches:
            self._end_cycle()
        if not self._batches:
            self._cycle_began = tracer.launches()
        key = tensor.dtype, op, factors
        if key in self._batches and self._batches[key].nbytes + tensor.nbytes > self._threshold:
            self._send(self._batches.pop(key))
        batch = self._batches.setdefault(key, _Batch(op, factors))
        batch.handles.append(Handle(tensor))
        batch.nbytes += tensor.nbytes
        batch.ready = torch.cuda.current_stream().record_event()
        return batch.handles[-1]

    def issue(self, output: torch.Tensor, collective: Callable[[], object], ready: torch.Event | None = None) -> Handle:
        if not output.is_cuda:
            collective()
            return Handle(output, turn=0)
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_event(ready or torch.cuda.current_stream().record_event())
        with torch.no_grad(), torch.cuda.stream(self._stream):
            collective()
        self._issued += 1
        return Handle(output, self._issued)

    def wait(self, handle: Handle) -> torch.Tensor:
        """One wait serves for all that has been issued, so that an update is not reported as hundreds of syncs."""
        self._end_cycle()
        if self._stream is not None and (handle.turn or 0) > self._awaited:
            self._awaited = self._issued
            torch.cuda.current_stream().wait_stream(self._stream)
            if self._blocks_host:
                message = "The synchronize() here is Horovod's own; HOROVOD_ENABLE_ASYNC_COMPLETION=1 removes it."
                tracer.assume("library", message, location())
                self._stream.synchronize()
        return handle.output

    def _end_cycle(self) -> None:
        batches, self._batches = self._batches, {}
        for batch in batches.values():
            self._send(batch)

    def _send(self, batch: _Batch) -> None:
        tensors = [handle.output for handle in batch.handles]
        collective = self._reduce_alone if len(tensors) == 1 else self._reduce_fused
        if len(tensors) > 1 and self._buffer is None:
            self._buffer = torch.empty(self._threshold, dtype=torch.uint8, device="cuda")
            message = (
                f"Horovod fuses the tensors that come within a cycle, taken as {self._cycle_launches:g} launches, "
                f"up to {self._threshold / 2**20:g} MiB. The ranks' negotiation is not counted."
            )
            tracer.assume("distributed", message)
        turn = self.issue(tensors[0], lambda: collective(tensors, batch), batch.ready).turn
        for handle in batch.handles:
            handle.turn = turn

    def _reduce_alone(self, tensors: list[torch.Tensor], batch: _Batch) -> None:
        before, after = batch.factors
        if before != 1:
            tensors[0].mul_(before)
        dist.all_reduce(tensors[0], batch.op)
        if after != 1:
            tensors[0].mul_(after)

    def _reduce_fused(self, tensors: list[torch.Tensor], batch: _Batch) -> None:
        assert self._buffer is not None
        if all(tracer.has_values(tensor) for tensor in tensors):  # counts and metrics, which a script may read
            packed = torch.cat([tensor.flatten() for tensor in tensors])  # the buffer is too large to keep values
            self._reduce_alone([packed], batch)
            for tensor, part in zip(tensors, packed.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))
            return
        packed = self._buffer[: batch.nbytes].view(tensors[0].dtype)
        launch_sweep("horovod::copy_to_fusion_buffer", tensors, [packed], instructions=1)  # the copies also scale
        dist.all_reduce(packed, batch.op)
        launch_sweep("horovod::copy_from_fusion_buffer", [packed], tensors, instructions=1)
