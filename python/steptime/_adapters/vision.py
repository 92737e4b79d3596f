"""The pretrained weights of torchvision and timm are not downloaded."""

import functools
from types import ModuleType
from typing import Any

import torch

from .._patching.patches import Patches
from .weights import note_no_weights


class _NoWeights(dict[str, Any]):
    """Stands in for a downloaded state dict."""


def _skip_torchvisions_weights(patches: Patches, api: ModuleType) -> None:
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


def _skip_timms_weights(patches: Patches, builder: ModuleType) -> None:
    patches.set(builder, "load_pretrained", lambda model, *_, **__: note_no_weights(type(model).__name__))


PATCHES = {"torchvision.models._api": _skip_torchvisions_weights, "timm.models._builder": _skip_timms_weights}
