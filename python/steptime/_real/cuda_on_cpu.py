"""For --device cpu: what a script puts on CUDA goes to the CPU.

Functions are wrapped one by one. A TorchFunctionMode would be shorter, but would slow every call of the step that is
being measured, and turn off some of torch's fast paths.
"""

import contextlib
import functools
import importlib
import os
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from .._native.source import TORCH_FOLDER
from .._patching.patches import Patches
from . import library

_CPU = torch.device("cpu")


def _is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _redirected(
    function: Callable[..., Any], position: int | None = None, keyword: str = "device"
) -> Callable[..., Any]:
    """`position` is where the device may come among the positional arguments."""

    @functools.wraps(function)
    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        if position is not None and len(args) > position and _is_cuda(args[position]):
            args = (*args[:position], "cpu", *args[position + 1 :])
        if _is_cuda(kwargs.get(keyword)):
            kwargs[keyword] = "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)

    return on_cpu


def _redirect_tensors(patches: Patches) -> None:
    factories = {function.__name__ for function in torch.utils._device._device_constructors()}
    for name, function in list(vars(torch).items()):
        if isinstance(function, types.BuiltinFunctionType) and (name in (*factories, "normal") or "_like" in name):
            patches.set(torch, name, _redirected(function))
            torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")  # for TorchScript
    for name in "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros":
        patches.set(torch.Tensor, name, _redirected(getattr(torch.Tensor, name)))
    patches.set(torch.Tensor, "to", _redirected(torch.Tensor.to, 1))
    patches.set(torch._C._nn, "_parse_to", _redirected(torch._C._nn._parse_to, 0))

    def cuda(
        tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None
    ) -> torch.Tensor:
        return tensor if memory_format is None else tensor.to(_CPU, memory_format=memory_format)

    patches.set(torch.Tensor, "cuda", cuda)
    patches.set(torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor)
    patches.set(torch.Tensor, "record_stream", lambda *_: None)
    context = torch.utils._device.DeviceContext
    patches.set(context, "__init__", _redirected(context.__init__, 1))
    torch.serialization.register_package(
        1, lambda _: None, lambda storage, location: storage if _is_cuda(location) else None
    )


def _redirect_generators(patches: Patches) -> None:
    plain = torch.Generator

    class StandsForGenerator(type):
        __call__ = staticmethod(_redirected(plain, 0))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, plain)

    patches.set(torch, "Generator", StandsForGenerator("Generator", (), {}))


def _autocast_on_cpu(
    begin: Callable[..., None], self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any
) -> None:
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    begin(self, device_type, dtype, *args, **kwargs)


def _scaler_on_cpu(create: Callable[..., None], self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
    create(self, "cpu", *args, **kwargs)


class _Nothing(contextlib.nullcontext[None]):
    """A stream, or a choice of device: the CPU has one queue."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def wait_stream(self, *_: Any) -> None:
        pass

    wait_event = synchronize = wait_stream


class _Event(_Nothing):
    def record(self, *_: Any) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, later: "_Event") -> float:
        return (later._time - self._time) * 1000

    wait = _Nothing.synchronize


def _answer_for_cuda(patches: Patches, cpu: dict[str, Any]) -> None:
    """Torch's own code is told the truth, so that it takes its CPU paths."""
    major, minor = cpu["compute_capability"]
    memory = cpu["memory_bytes"]
    properties = types.SimpleNamespace(
        name=cpu["name"], major=major, minor=minor, total_memory=memory, multi_processor_count=cpu["sm_count"]
    )
    answers: dict[str, Callable[[], Any]] = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        "current_device": lambda: 0,
        "get_device_name": lambda: cpu["name"],
        "get_device_capability": lambda: (major, minor),
        "get_device_properties": lambda: properties,
        "get_rng_state": torch.get_rng_state,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "mem_get_info": lambda: (memory - library.cpu_bytes(), memory),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), library.cpu_bytes),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), library.cpu_peak_bytes),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Nothing),
        **dict.fromkeys(("init", "set_device", "synchronize", "reset_peak_memory_stats"), lambda: None),
    }

    def for_scripts(real: Callable[..., Any], answer: Callable[[], Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def either(*args: Any, **kwargs: Any) -> Any:
            return real(*args, **kwargs) if sys._getframe(1).f_code.co_filename.startswith(TORCH_FOLDER) else answer()

        return either

    for name, answer in answers.items():
        patches.set(torch.cuda, name, for_scripts(getattr(torch.cuda, name), answer))
    for name, stand_in in {"Stream": _Nothing, "Event": _Event, "device": _Nothing}.items():
        patches.set(torch.cuda, name, stand_in)


def _with_gloo(position: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`position` is where the backend may come among the positional arguments."""
    kwargs.pop("device_id", None)
    if len(args) > position:
        return function(*args[:position], "gloo", *args[position + 1 :], **kwargs)
    return function(*args, **kwargs | {"backend": "gloo"})


def _replicate_on_cpu(
    wrap: Any, self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
) -> None:
    wrap(self, module, None, None, *args, **kwargs)


def _redirect_collectives(patches: Patches) -> None:
    """gloo stands in for NCCL."""
    distributed = torch.distributed
    for module in distributed, distributed.distributed_c10d, distributed.device_mesh:
        patches.wrap(module, "init_process_group", functools.partial(_with_gloo, 0))
        patches.wrap(module, "new_group", functools.partial(_with_gloo, 2))
    patches.wrap(distributed, "barrier", lambda barrier, *args, device_ids=None, **kwargs: barrier(*args[:2], **kwargs))
    patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _replicate_on_cpu)
    meshes = distributed.device_mesh
    patches.set(meshes.DeviceMesh, "__init__", _redirected(meshes.DeviceMesh.__init__, 1, "device_type"))


def put_cuda_on_cpu(patches: Patches, cpu: dict[str, Any]) -> None:
    importlib.import_module("torch._dynamo")  # its tables must hold torch's own functions and classes

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _redirect_tensors(patches)
    _redirect_generators(patches)
    patches.wrap(torch.autocast, "__init__", _autocast_on_cpu)
    patches.wrap(torch.amp.GradScaler, "__init__", _scaler_on_cpu)
    _answer_for_cuda(patches, cpu)
    if torch.distributed.is_available():
        _redirect_collectives(patches)
