"""What stands in for pretrained weights, and for the ways of placing them that need a real machine."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._native import tracer
from .._native.source import location


def note_no_weights(name: object) -> None:
    tracer.assume("weights", f"The weights of {name} were not loaded: random ones stand in.", location())


def load_no_weights(name: object, *_: Any, **__: Any) -> dict[str, torch.Tensor]:
    note_no_weights(name)
    return {}


def warn_of_ignored_option(option: str, consequence: str) -> None:
    tracer.assume("option", f"{option} is ignored: {consequence}.", location(), warning=True)


def warn_of_ignored_quantisation(method: str) -> None:
    message = f"Weights quantised by {method} are not modelled: the time and memory are those of the plain model."
    tracer.assume("weights", message, location(), warning=True)


def made_up(shape: Iterable[int], dtype: torch.dtype) -> torch.Tensor:
    """A weight on the host. A large one takes no memory."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    if tensor.nbytes < tracer.LARGE_HOST_BYTES and dtype.is_floating_point:
        return tensor.copy_(torch.randn(tensor.shape, device="cpu").mul_(0.02))
    tracer.leave_unfilled(tensor)
    return tensor


def on_one_device(device_map: Any) -> Any:
    """In place of a device_map that may spread a model over GPUs, the host and the disk."""
    if isinstance(device_map, Mapping):
        if len(set(map(str, device_map.values()))) == 1 and "disk" not in device_map.values():
            return device_map
    elif device_map not in ("auto", "balanced", "balanced_low_0", "sequential"):
        return device_map
    if isinstance(device_map, Mapping) or torch.cuda.device_count() > 1:
        warn_of_ignored_option("device_map", "the whole model is put on one GPU")
    else:
        tracer.assume("weights", "device_map puts the whole model on the GPU; offloading is not modelled.", location())
    return {"": 0}
