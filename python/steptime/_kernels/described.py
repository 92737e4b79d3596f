"""Records kernels whose work Python has worked out. costmodel/rules/outside_aten.cpp prices their figures."""

import math
from collections.abc import Mapping, Sequence

import torch

from .._native import tracer

Tensors = Sequence[torch.Tensor]


def distinct_elements(tensor: torch.Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)


def launch(name: str, inputs: Tensors, outputs: Tensors, figures: Mapping[str, float]) -> None:
    """The kernel computes in the dtype of its first input."""
    tracer.launch_fused(name, inputs, outputs, figures.items())


def _traffic(inputs: Tensors, outputs: Tensors) -> dict[str, float]:
    return {"read_bytes": sum(t.nbytes for t in inputs), "written_bytes": sum(t.nbytes for t in outputs)}


def launch_sweep(name: str, inputs: Tensors, outputs: Tensors, instructions: float) -> None:
    """One pass that reads each input and writes each output, with so many instructions for each element."""
    elements = max(tensor.numel() for tensor in (*inputs, *outputs))
    figures = {"elements": elements, "arithmetic": instructions * elements, **_traffic(inputs, outputs)}
    launch(name, inputs, outputs, figures)


def launch_product(name: str, inputs: Tensors, output: torch.Tensor, depth: int) -> None:
    """A linear layer's product, in which each element of `output` is a sum of `depth` terms."""
    sizes = {"m": math.prod(output.shape[:-1]), "n": output.shape[-1], "k": depth}
    figures = {"product_flops": 2 * output.numel() * depth, **sizes, **_traffic(inputs, [output])}
    launch(name, inputs, [output], figures)
