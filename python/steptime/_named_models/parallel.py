"""Shards a model by name between its replicas."""

import os
from collections.abc import Iterable

import torch

from .workload import Options


def join_world() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl")


def blocks_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The repeated layers: the members of the outermost lists whose members are all of one class."""
    children = list(module.children())
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    if is_list and len(set(map(type, children))) == 1 and not isinstance(children[0], torch.nn.ModuleList):
        return children
    return [block for child in children for block in blocks_of(child)]


def mesh_of(**degrees: int) -> "torch.distributed.device_mesh.DeviceMesh":
    """The last degree is between neighbouring GPUs."""
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cuda", tuple(degrees.values()), mesh_dim_names=tuple(degrees))


def shard(
    modules: Iterable[torch.nn.Module],
    mesh: "torch.distributed.device_mesh.DeviceMesh",
    options: Options,
    compute_dtype: torch.dtype | None,
) -> None:
    """FSDP2 over each, in order. `mesh` has the dimensions `ddp` and `shard`."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    precision = MixedPrecisionPolicy(compute_dtype, compute_dtype and torch.float32)
    between = mesh["ddp", "shard"] if mesh["ddp"].size() > 1 else mesh["shard"]
    reshards = False if options.layout.keeps_weights_whole else None
    for module in modules:
        fully_shard(module, mesh=between, mp_policy=precision, reshard_after_forward=reshards)


def materialise(model: torch.nn.Module) -> None:
    """It is on the meta device until now."""
    model.to_empty(device="cuda")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(0.01)
        for buffer in model.buffers():
            buffer.zero_()
