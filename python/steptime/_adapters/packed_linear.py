"""Linear layers as GPTQ and AWQ checkpoints keep them. Their own kernels need a CUDA toolchain, so these stand in."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from .._kernels.described import launch_product, launch_sweep
from .._native import tracer
from .._native.source import location

PACKED_METHODS = ("gptq", "awq")
MOST_FUSED_ROWS = 256  # assumed: with more, unpacking the whole weight first costs little beside the product
UNPACKING_INSTRUCTIONS = 5  # a shift, a mask, a conversion, a subtraction and a scaling


def _unpacked(layer: "PackedLinear", dtype: torch.dtype) -> torch.Tensor:
    weight = torch.empty(layer.out_features, layer.in_features, dtype=dtype, device="cuda")
    launch_sweep(f"{layer.method}::dequantize", layer.packed(), [weight], UNPACKING_INSTRUCTIONS)
    return weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layer: "PackedLinear") -> torch.Tensor:
        ctx.layer = layer
        if x.numel() > MOST_FUSED_ROWS * layer.in_features:
            return torch.nn.functional.linear(x, _unpacked(layer, x.dtype))
        result = x.new_empty(*x.shape[:-1], layer.out_features)
        launch_product(f"{layer.method}::gemm", [x, *layer.packed()], result, layer.in_features)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ _unpacked(ctx.layer, gradient.dtype), None


class PackedLinear(torch.nn.Linear):
    """For each group of inputs and each output there is a float16 scale, and a zero point as wide as a weight."""

    def __init__(self, inputs: int, outputs: int, bias: Any, method: str, bits: int, group_size: int) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")
        groups = math.ceil(inputs / group_size) if group_size > 0 else 1

        def frozen(*shape: int, dtype: torch.dtype = torch.int32) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)

        self.method, self.bias = method, bias
        self.weight = frozen(outputs, math.ceil(inputs * bits / 32))
        self.qzeros = frozen(groups, math.ceil(outputs * bits / 32))
        self.scales = frozen(groups, outputs, dtype=torch.int16)  # an integer, so that no cast of the model widens it
        self.g_idx = frozen(inputs) if method == "gptq" else None

    def packed(self) -> list[torch.Tensor]:
        return [self.weight, self.qzeros, self.scales]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not (x.is_cuda and self.weight.is_cuda):
            raise RuntimeError(
                f"a {self.method} layer is on {self.weight.device} and its input on {x.device}, not cuda"
            )
        if torch.is_autocast_enabled("cuda"):
            x = x.to(torch.get_autocast_dtype("cuda"))
        result: torch.Tensor = _Product.apply(x, self)
        return result if self.bias is None else result + self.bias.to(result.dtype)


def pack_linear_layers(model: torch.nn.Module, settings: Mapping[str, Any]) -> None:
    """Replaces the linear layers in the numbered blocks of a model on `meta`, unless the settings leave them out."""
    method, bits = settings["quant_method"], settings.get("bits", settings.get("w_bit", 4))
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    kept = settings.get("modules_to_not_convert") or ()
    chosen = [name for names in settings.get("modules_in_block_to_quantize") or () for name in names]
    for name, layer in list(model.named_modules()):
        is_transposed = type(layer).__name__ == "Conv1D"
        if (type(layer) is not torch.nn.Linear and not is_transposed) or not re.search(r"\.\d+\.", name):
            continue
        if not any(f".{part}." in f".{name}." for part in kept) and (not chosen or name.endswith(tuple(chosen))):
            inputs, outputs = layer.weight.shape if is_transposed else layer.weight.shape[::-1]
            model.set_submodule(name, PackedLinear(inputs, outputs, layer.bias, method, bits, group_size))
    message = f"{method.upper()} layers have their true bytes, but their time is that of unpacking and a plain product."
    tracer.assume("quantisation", message, location(), warning=True)
    if any(parameter.dim() == 3 and "expert" in name for name, parameter in model.named_parameters()):
        tracer.assume(
            "weights", "Experts' weights are counted as if they were not quantised.", location(), warning=True
        )
