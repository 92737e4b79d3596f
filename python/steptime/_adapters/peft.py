"""Adapters are set up without factorising made-up weights on the host, and a saved one needs only its config."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._native import tracer
from .._patching.patches import Patches
from .weights import load_no_weights


def _without_host_arithmetic(set_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = tracer.skip_host_arithmetic(True)
    try:
        with torch.no_grad():
            return set_up(*args, **kwargs)
    finally:
        tracer.skip_host_arithmetic(before)


def _patch_tuners(patches: Patches, tuners: ModuleType) -> None:
    for name in "__init__", "inject_adapter":
        patches.wrap(tuners.BaseTuner, name, _without_host_arithmetic)


def _leading_mask(base_layer: Any, r: int, *_: Any, **__: Any) -> torch.Tensor:
    """SHiRA's mask, with as many entries as its random one but only the rows that they need. On the GPU, a whole one
    would be too large to keep its values."""
    from peft.tuners.tuners_utils import _get_in_out_features

    inputs, outputs = (size or 0 for size in _get_in_out_features(base_layer))
    entries = r * (inputs + outputs)
    return torch.arange(math.ceil(entries / inputs) * inputs, device="cpu").view(-1, inputs) < entries


def _patch_loading(patches: Patches, models: ModuleType) -> None:
    def set_weights(set_them: Callable[..., Any], model: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            set_them(model, weights, *args, **kwargs) if weights else torch.nn.modules.module._IncompatibleKeys([], [])
        )

    patches.set(models, "load_peft_weights", load_no_weights)
    patches.wrap(models, "set_peft_model_state_dict", set_weights)


PATCHES: dict[str, Callable[[Patches, ModuleType], None]] = {
    "peft.tuners.tuners_utils": _patch_tuners,
    "peft.tuners.shira.config": lambda patches, shira: patches.set(shira, "random_mask", _leading_mask),
    "peft.peft_model": _patch_loading,
}
