"""Pretrained weights are not downloaded."""

import functools
from types import ModuleType
from typing import Any

import torch

from .._hooks import StepHooks
from .._imports import when_imported
from .._patches import Patches
from .weights import note_no_weights


class _NoWeights(dict[str, Any]):
    """Stands in for a downloaded state dict."""


def _skip_weights(patches: Patches, api: ModuleType) -> None:
    load = torch.nn.Module.load_state_dict

    def get_state_dict(weights: Any, *_: Any, **__: Any) -> _NoWeights:
        note_no_weights(weights)
        return _NoWeights()

    @functools.wraps(load)
    def load_state_dict(module: torch.nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, _NoWeights):
            return torch.nn.modules.module._IncompatibleKeys([], [])
        return load(module, state_dict, *args, **kwargs)

    patches.set(api.WeightsEnum, "get_state_dict", get_state_dict)
    patches.set(torch.nn.Module, "load_state_dict", load_state_dict)


def adapt(patches: Patches, _: StepHooks) -> None:
    when_imported(patches, "torchvision.models._api", functools.partial(_skip_weights, patches))
