"""Tells the tracer which GPU tensors are parameters, gradients, buffers and optimizer state, and whose."""

from collections.abc import Iterable

import torch

from .._native import tracer
from .._native.tracer import NO_MODULE, Role


def _label(tensor: object, role: Role, module: int) -> None:
    if not isinstance(tensor, torch.Tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):  # a DTensor or a quantised one, which holds others
        for name in tensor.__tensor_flatten__()[0]:
            _label(getattr(tensor, name), role, module)
    else:
        tracer.label(tensor, role, module)


def _label_parameter(parameter: torch.Tensor, module: int) -> None:
    _label(parameter, Role.PARAMETER, module)
    _label(getattr(parameter, "ds_tensor", None), Role.PARAMETER, module)  # ZeRO-3's shard
    scales = getattr(parameter, "quant_state", None)  # of bitsandbytes, which may be quantised in turn
    for state in scales, getattr(scales, "state2", None):
        _label(getattr(state, "absmax", None), Role.PARAMETER, module)
    if parameter.is_leaf:
        _label(parameter.grad, Role.GRADIENT, module)


def label_tensors(modules: Iterable[tuple[torch.nn.Module, int]], optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """`modules` gives each module with its number. A tied parameter belongs to the first that holds it."""
    owners: dict[int, int] = {}
    with torch._C.DisableTorchFunction():  # a lazy parameter refuses to be looked at
        for module, number in modules:
            for buffer in module._buffers.values():
                _label(buffer, Role.OTHER, number)
            for parameter in module._parameters.values():
                if parameter is not None:
                    _label_parameter(parameter, owners.setdefault(id(parameter), number))
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    _label_parameter(parameter, owners.get(id(parameter), NO_MODULE))
            for key, state in optimizer.state.items():
                for value in state.values() if isinstance(state, dict) else ():
                    _label(value, Role.OPTIMIZER_STATE, owners.get(id(key), NO_MODULE))
