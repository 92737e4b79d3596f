"""apex's fused norms, as PyTorch's own, which are one kernel too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..._native import tracer
from ..._native.source import location

Shape = Sequence[int]
Tensor = torch.Tensor


def _is_in_autocast_block() -> bool:
    """amp's O1 turns autocast on without one, and leaves these norms alone."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and torch.is_autocast_enabled("cuda")


def _normalize(
    norm: Callable[..., Tensor], input: Tensor, shape: Shape, weights: Sequence[Any], eps: Any, memory_efficient: bool
) -> Tensor:
    """Under autocast, PyTorch's norms widen to float32 and apex's narrow."""
    if memory_efficient:
        message = "apex's memory_efficient norms are priced as ordinary ones, which keep their input."
        tracer.assume("memory", message, location(), warning=True)
    dtype = torch.get_autocast_dtype("cuda") if _is_in_autocast_block() else input.dtype
    with torch._C._DisableAutocast():
        return norm(input.to(dtype), shape, *(None if w is None else w.to(dtype) for w in weights), eps=eps)


def fused_layer_norm_affine(
    input: Tensor, weight: Any, bias: Any, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _normalize(F.layer_norm, input, normalized_shape, (weight, bias), eps, memory_efficient)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _normalize(F.layer_norm, input, normalized_shape, (), eps, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor, weight: Any, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _normalize(F.rms_norm, input, normalized_shape, (weight,), eps, memory_efficient)


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    return _normalize(F.rms_norm, input, normalized_shape, (), eps, memory_efficient)


class FusedLayerNorm(torch.nn.LayerNorm):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.memory_efficient = memory_efficient

    def forward(self, input: Tensor) -> Tensor:
        weights = self.weight, self.bias
        return _normalize(F.layer_norm, input, self.normalized_shape, weights, self.eps, self.memory_efficient)


class FusedRMSNorm(torch.nn.RMSNorm):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.memory_efficient = memory_efficient

    def forward(self, input: Tensor) -> Tensor:
        return _normalize(F.rms_norm, input, self.normalized_shape, (self.weight,), self.eps, self.memory_efficient)


INTERFACE = (
    FusedLayerNorm,
    FusedRMSNorm,
    fused_layer_norm,
    fused_layer_norm_affine,
    fused_rms_norm,
    fused_rms_norm_affine,
)
