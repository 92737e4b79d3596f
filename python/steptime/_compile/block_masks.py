"""Gives a BlockMask its counts of blocks where making it left them unknown: its whole mask was too large to have
values, or came from a fused kernel. The mask's function is evaluated on the host, at a sample of each block."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._native import tracer
from .._patching.patches import Patches

MOST_POINTS = 1 << 24  # of a mask, unless its blocks' corners alone are more
POINTS_AT_ONCE = 1 << 22


class _UnknownValuesError(Exception):
    pass


class _OnTheHost(torch.overrides.TorchFunctionMode):
    """Replaces the GPU tensors that the function has captured by their values."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cuda:
            return tensor
        if id(tensor) not in self._copies:
            if not tracer.has_values(tensor):
                raise _UnknownValuesError
            self._copies[id(tensor)] = tensor, tensor.cpu()
        return self._copies[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._copy, (args, kwargs or {}))
        return func(*args, **kwargs)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    tracer.set_compiling(True)
    try:
        yield
    finally:
        tracer.set_compiling(False)


def _positions(length: int, block: int, samples: int) -> torch.Tensor:
    """A row for each block, with its first and last positions, where causal, window and document masks change."""
    offsets = torch.linspace(0, block - 1, min(samples, block), device="cpu").round().long()
    return (torch.arange(0, length, block, device="cpu")[:, None] + offsets).clamp(max=length - 1)


def _count_blocks(mask: Any, samples: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of blocks, how many the mask touches and how many it keeps whole."""
    from torch.nn.attention.flex_attention import create_mask

    batch, heads, _ = mask.kv_num_blocks.shape
    queries, keys = (_positions(*sizes, samples) for sizes in zip(mask.seq_lengths, mask.BLOCK_SIZE, strict=True))
    on_the_host = _OnTheHost()
    touched, whole = [], []
    for rows in queries.split(max(POINTS_AT_ONCE // (batch * heads * queries.shape[1] * keys.numel()), 1)):
        places = rows.flatten(), keys.flatten()

        def at_samples(b: Any, h: Any, q: Any, k: Any, /, *, places: Any = places) -> Any:
            position = places[0][q], places[1][k]
            with on_the_host:
                return on_the_host._copy(mask.mask_mod(b, h, *position))

        kept = create_mask(at_samples, batch, heads, rows.numel(), keys.numel(), "cpu")
        kept = kept.reshape(batch, heads, *rows.shape, *keys.shape)
        touched.append(kept.any(3).any(4).sum(3))
        whole.append(kept.all(3).all(4).sum(3))
    return torch.cat(touched, 2), torch.cat(whole, 2)


def _fill_in(mask: Any) -> None:
    if not mask.kv_num_blocks.is_cuda or tracer.has_values(mask.kv_num_blocks):
        return
    blocks = mask.kv_indices.numel()
    samples = max(math.isqrt(MOST_POINTS // blocks), 2)
    samples = min(samples, 8)  # more would take long where a mask is made in every step
    # Where the function cannot run here, the counts stay unknown, and the attention that reads them says so.
    with unrecorded(), contextlib.suppress(_UnknownValuesError, RuntimeError, IndexError):
        touched, whole = _count_blocks(mask, samples)
        if mask.full_kv_num_blocks is not None:
            mask.full_kv_num_blocks.copy_(whole)
            touched -= whole
        mask.kv_num_blocks.copy_(touched)
        message = f"The blocks that flex_attention's mask keeps are found from {samples} x {samples} points in each."
        tracer.assume("attention", message)


def with_known_blocks(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_and_fill_in(*args: Any, **kwargs: Any) -> Any:
        mask = create(*args, **kwargs)
        if not torch.compiler.is_compiling():
            _fill_in(mask)
        return mask

    return create_and_fill_in


def watch_block_masks(patches: Patches, flex: ModuleType) -> None:
    create, compile_function = flex.create_block_mask, torch.compile
    watched = with_known_blocks(create)

    @functools.wraps(compile_function)
    def compile_and_watch(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if model is watched or model is create:
            return with_known_blocks(compile_function(create, *args, **kwargs))
        return compile_function(model, *args, **kwargs)

    patches.set(flex, "create_block_mask", watched)
    patches.set(torch, "compile", compile_and_watch)
