"""A stand-in for horovod.torch. An installed Horovod cannot serve: its collectives are native code that needs real GPU
memory, and ranks that its own launcher started."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._native import tracer
from ..._native.core import InputError
from ..._native.source import location
from ..._patching.patches import Patches
from ..absent import Contents
from .operations import Compression, Operations, Reduction
from .optimizer import distribute

VERSION = "0.28.1"  # whose interface the stand-in has
_BUILD = {"nccl_built": True, "cuda_built": True, "gloo_built": True, "gloo_enabled": True} | dict.fromkeys(
    ("mpi_built", "mpi_enabled", "mpi_threads_supported", "ddl_built", "ccl_built", "rocm_built"), False
)


def _run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    np: int | None = None,
    **_placement: Any,
) -> list[Any]:
    asked, gpus = num_proc or np or 1, int(os.environ["WORLD_SIZE"])
    if asked != gpus:
        raise InputError(f"{location()} starts {asked} processes, but the estimate is for {gpus}; give --gpus {asked}")
    return [func(*args, **(kwargs or {}))] * gpus


def contents(_: Patches) -> Contents:
    tracer.assume("library", f"A stand-in took the place of Horovod {VERSION}, as built with NCCL.", location())
    operations = Operations()
    interface: dict[str, Any] = {name: getattr(operations, name) for name in vars(Operations) if name[0] != "_"}
    interface |= {name: functools.partial(bool, answer) for name, answer in _BUILD.items()}
    interface |= Reduction.__members__
    interface |= {"Compression": Compression, "DistributedOptimizer": functools.partial(distribute, operations)}
    return {
        "horovod": {"__version__": VERSION, "run": _run},
        "horovod.torch": interface,
        "horovod.torch.mpi_ops": interface,
        "horovod.torch.compression": {"Compression": Compression},
    }
