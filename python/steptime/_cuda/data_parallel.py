"""What nn.DataParallel needs of CUDA: scattering, gathering and broadcasting between one process's GPUs."""

import sys
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors

from .._native import tracer
from .._patching.patches import Patches
from .._watch.hooks import StepHooks


def _gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


def _scatter(
    tensor: torch.Tensor, devices: list[int], sizes: Sequence[int] | None, dim: int, streams: list[Any] | None
) -> list[torch.Tensor]:
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    moved = []
    for part, device, stream in zip(parts, devices, streams or [None] * len(devices), strict=False):
        with torch.cuda.stream(stream):
            moved.append(part.to(_gpu(device), non_blocking=True))
    return moved


def _gather(tensors: list[torch.Tensor], dim: int, destination: int | None) -> torch.Tensor:
    device = "cpu" if destination == -1 else "cuda" if destination is None else _gpu(destination)
    sizes = [tensor.shape[dim] for tensor in tensors]
    shape = list(tensors[0].shape)
    shape[dim] = sum(sizes)
    whole = tensors[0].new_empty(shape, device=device)
    for part, tensor in zip(whole.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor, non_blocking=destination != -1)
    return whole


def _broadcast(tensor: torch.Tensor, devices: list[int]) -> list[torch.Tensor]:
    return [tensor.to(_gpu(device), non_blocking=True) for device in devices]


def _broadcast_coalesced(tensors: list[torch.Tensor], devices: list[int], bucket_bytes: int) -> list[list[Any]]:
    copies: list[dict[int, torch.Tensor]] = [{} for _ in devices[1:]]
    for bucket in _take_tensors(tensors, bucket_bytes) if copies else ():
        for copy, flat in zip(copies, _broadcast(_flatten_dense_tensors(bucket), devices[1:]), strict=True):
            # As in PyTorch, they share memory but are no views of one another.
            parts = (part.data for part in _unflatten_dense_tensors(flat, bucket))
            copy.update(zip(map(id, bucket), parts, strict=True))
    return [list(tensors), *([copy[id(tensor)] for tensor in tensors] for copy in copies)]


def _run_at_start(target: Callable[..., None], args: tuple[Any, ...]) -> SimpleNamespace:
    """In place of a replica's thread. They take turns at Python's lock anyway."""
    return SimpleNamespace(start=lambda: target(*args), join=lambda: None)


def run_data_parallel(patches: Patches, hooks: StepHooks) -> None:
    def replicate(copy: Callable[..., torch.nn.Module], module: torch.nn.Module) -> torch.nn.Module:
        replica = copy(module)
        hooks.note_replica(replica, module)
        # Assumed: setting each of a replica's attributes costs what a call into PyTorch does.
        tracer.count_host_calls(1 + len(module._parameters) + len(module._buffers) + len(module._modules))
        return replica

    for function in _scatter, _gather, _broadcast, _broadcast_coalesced:
        patches.set(torch._C, function.__name__, function)
    patches.set(torch.cuda.nccl, "is_available", lambda _: False)
    patches.wrap(torch.nn.Module, "_replicate_for_data_parallel", replicate)
    in_turn = SimpleNamespace(Thread=_run_at_start, Lock=threading.Lock)
    patches.set(sys.modules["torch.nn.parallel.parallel_apply"], "threading", in_turn)
