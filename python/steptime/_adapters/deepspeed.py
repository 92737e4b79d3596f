"""DeepSpeed's own Python runs. The operators that it would compile are stood in for, or refused."""

import copy
import importlib
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from .._distributed.launchers import torchrun_variables
from .._native import tracer
from .._native.core import InputError
from .._native.request import World
from .._native.source import location
from .._patching.patches import Patches
from .apex.optimizers import Tensors, launch_adam


def _update(step: torch.Tensor, weights: Tensors, gradients: Tensors, means: Tensors, squares: Tensors) -> None:
    tracer.assume("estimator", "DeepSpeed's Adam is priced as PyTorch's fused one, which moves the same bytes.")
    launch_adam(step, weights, gradients, means, squares)


def _fused_adam() -> SimpleNamespace:
    step = torch.ones((), device="cuda")

    def multi_tensor_adam(_chunk: int, _overflow: torch.Tensor, lists: list[Tensors], *_: Any) -> None:
        gradients, weights, means, squares = lists
        _update(step, weights, gradients, means, squares)

    return SimpleNamespace(multi_tensor_adam=multi_tensor_adam)


def _cpu_adam() -> SimpleNamespace:
    def update(*arguments: Any) -> None:
        """A fifth tensor takes a copy in half precision, whose few bytes are left out."""
        tensors = [[argument] for argument in arguments if isinstance(argument, torch.Tensor)][:4]
        if tensors[0][0].numel() >= tracer.LARGE_HOST_ELEMENTS:
            _update(torch.ones((), device="cpu"), *tensors)

    return SimpleNamespace(
        **dict.fromkeys(("adam_update", "adam_update_scaled", "adam_update_scaled_copy"), update),
        **dict.fromkeys(("create_adam", "destroy_adam"), lambda *_: 0),
        **dict.fromkeys(("adam_copy_supported", "adam_grad_scale_supported"), lambda: True),
        adam_block_numel=lambda: 128,
    )


_OPERATORS: dict[str, Callable[[], SimpleNamespace]] = {"fused_adam": _fused_adam, "cpu_adam": _cpu_adam}


def _load(builder: Any, *_: Any, **__: Any) -> SimpleNamespace:
    if builder.name not in _OPERATORS:
        raise InputError(
            f"{location()} needs DeepSpeed's operator {builder.name}, which steptime does not model; "
            "it has DeepSpeed's Adam, on the GPU and offloaded to the CPU"
        )
    return _OPERATORS[builder.name]()


def _patch_builder(patches: Patches, builder: ModuleType) -> None:
    patches.set(builder.OpBuilder, "load", _load)


def _start_engine(start: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    start(engine, *args, **kwargs)
    if engine.zero_offload_optimizer() is not None or engine.zero_offload_param() is not None:
        tracer.assume("host", "With offloading, arithmetic on large host tensors is priced, but not carried out.")
        tracer.skip_host_arithmetic(True)  # its buffers may be larger than this machine's memory


def _patch_engine(patches: Patches, engine: ModuleType) -> None:
    patches.wrap(engine.DeepSpeedEngine, "_configure_distributed_model", _start_engine)
    patches.set(torch.nn.functional, "linear", torch.nn.functional.linear)  # ZeRO 3 replaces it for good


def _patch_start(patches: Patches, communication: ModuleType) -> None:
    def be_the_only_rank(*_: Any, **__: Any) -> None:
        """On one GPU no launcher has set these, and DeepSpeed would ask MPI."""
        for name, value in torchrun_variables(World()).items():
            patches.set_environment(name, value)

    patches.set(communication, "mpi_discovery", be_the_only_rank)
    patches.set(communication, "cdb", None)  # its backend, which must not outlive this world


def _forget_groups_afterwards(patches: Patches, groups: ModuleType) -> None:
    for name, value in list(vars(groups).items()):
        if name.isupper() and (value is None or isinstance(value, dict)):
            patches.set(groups, name, copy.copy(value))


def _use_cuda(patches: Patches, accelerators: ModuleType) -> None:
    """Imported before the virtual GPU, it has settled for the CPU."""
    if accelerators.ds_accelerator is not None and accelerators.ds_accelerator.device_name() == "cpu":
        cuda = importlib.import_module("deepspeed.accelerator.cuda_accelerator")
        patches.set(accelerators, "ds_accelerator", cuda.CUDA_Accelerator())


PATCHES = {
    "deepspeed.accelerator.real_accelerator": _use_cuda,
    "deepspeed.ops.op_builder.builder": _patch_builder,
    "deepspeed.runtime.engine": _patch_engine,
    "deepspeed.comm.comm": _patch_start,
    "deepspeed.utils.groups": _forget_groups_afterwards,
}
