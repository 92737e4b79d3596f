"""Horovod's ranks and collectives, over torch.distributed. Each public method is a function of horovod.torch."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from ..._native import tracer
from ..._native.source import location
from ..absent import refuse
from .fusion import Handle, Queue


class Reduction(enum.Enum):
    Average = "AVG"
    Sum = "SUM"
    Min = "MIN"
    Max = "MAX"
    Product = "PRODUCT"
    Adasum = None


class _Compressor:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        return tensor.to(self._dtype) if self._dtype and tensor.is_floating_point() else tensor, tensor.dtype

    def decompress(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(dtype) if tensor.dtype != dtype else tensor


class Compression:
    none = _Compressor(None)
    fp16 = _Compressor(torch.float16)


def refuse_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value:
            refuse(f"Horovod's option {name}")


class _Differentiable(torch.autograd.Function):
    """Gives a collective's result its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: Any, backward: Any) -> Any:
        ctx.gradient_of = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.gradient_of(gradient), None, None


class Operations:
    def __init__(self) -> None:
        self._started: Queue | None = None

    @property
    def _queue(self) -> Queue:
        if self._started is None:
            raise ValueError("call hvd.init() before Horovod's other functions")
        return self._started

    def init(self, comm: Any = None, process_sets: Any = None) -> None:
        refuse_options({"comm": comm, "process_sets": process_sets})
        if not dist.is_initialized():
            dist.init_process_group("nccl")
        self._started = self._started or Queue()

    def shutdown(self) -> None:
        self._started = None

    def is_initialized(self) -> bool:
        return self._started is not None

    def size(self) -> int:
        _ = self._queue
        return dist.get_world_size()

    def rank(self) -> int:
        _ = self._queue
        return dist.get_rank()

    def local_size(self) -> int:
        return min(self.size(), torch.cuda.device_count())

    def local_rank(self) -> int:
        return self.rank() % self.local_size()

    def cross_size(self) -> int:
        return self.size() // self.local_size()

    def cross_rank(self) -> int:
        return self.rank() // self.local_size()

    def is_homogeneous(self) -> bool:
        return True

    def barrier(self, **options: Any) -> None:
        """The hosts meet; the GPUs take no part."""
        refuse_options(options)
        self.allreduce_(torch.zeros(1, device="cpu"))

    def join(self, device: int = -1) -> int:
        self.barrier()
        return self.size() - 1

    def synchronize(self, handle: Handle | list[Handle]) -> Any:
        return [self._queue.wait(one) for one in handle] if isinstance(handle, list) else self._queue.wait(handle)

    def poll(self, handle: Handle | list[Handle]) -> bool:
        """A script asks until the answer is yes."""
        self.synchronize(handle)
        return True

    def allreduce_async_(
        self,
        tensor: torch.Tensor,
        average: bool | None = None,
        name: str | None = None,
        op: Reduction | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        **options: Any,
    ) -> Handle:
        refuse_options(options)
        if average is not None and op is not None:
            raise ValueError("give Horovod's allreduce either op or average")
        op = op or (Reduction.Sum if average is False else Reduction.Average)
        if op is Reduction.Adasum:
            refuse("horovod.torch.Adasum")
        return self._queue.reduce(tensor, getattr(dist.ReduceOp, op.value), (prescale_factor, postscale_factor))

    def allreduce_async(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Handle:
        return self.allreduce_async_(tensor.detach().clone(), *args, **kwargs)

    def allreduce_(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.synchronize(self.allreduce_async_(tensor, *args, **kwargs))

    def allreduce(
        self,
        tensor: torch.Tensor,
        average: bool | None = None,
        name: str | None = None,
        compression: Any = Compression.none,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def reduce(value: torch.Tensor) -> Any:
            return self.synchronize(self.allreduce_async(value, average, name, *args, **kwargs))

        compressed, context = compression.compress(tensor)
        return compression.decompress(_Differentiable.apply(compressed, reduce, reduce), context)

    def grouped_allreduce_async_(self, tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> list[Handle]:
        return [self.allreduce_async_(tensor, *args, **kwargs) for tensor in tensors]

    def grouped_allreduce_(self, tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        return self.synchronize(self.grouped_allreduce_async_(tensors, *args, **kwargs))

    def allgather_async(self, tensor: torch.Tensor, name: str | None = None, **options: Any) -> Handle:
        refuse_options(options)
        own = torch.atleast_1d(tensor.detach()).contiguous()
        output = own.new_empty(self.size() * len(own), *own.shape[1:])
        return self._queue.issue(output, lambda: dist.all_gather_into_tensor(output, own))

    def allgather(self, tensor: torch.Tensor, name: str | None = None, **options: Any) -> Any:
        return _Differentiable.apply(
            tensor,
            lambda value: self.synchronize(self.allgather_async(value, name, **options)),
            lambda gradient: self.allreduce(gradient).chunk(self.size())[self.rank()].view(tensor.shape),
        )

    def allgather_object(self, obj: Any, name: str | None = None, **options: Any) -> list[Any]:
        refuse_options(options)
        return [obj] * self.size()

    def broadcast_async_(self, tensor: torch.Tensor, root_rank: int, name: str | None = None, **options: Any) -> Handle:
        refuse_options(options)
        return self._queue.issue(tensor, lambda: dist.broadcast(tensor.detach(), root_rank))

    def broadcast_async(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Handle:
        return self.broadcast_async_(tensor.detach().clone(), *args, **kwargs)

    def broadcast_(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.synchronize(self.broadcast_async_(tensor, *args, **kwargs))

    def broadcast(self, tensor: torch.Tensor, root_rank: int, name: str | None = None, **options: Any) -> Any:
        return _Differentiable.apply(
            tensor,
            lambda value: self.synchronize(self.broadcast_async(value, root_rank, name, **options)),
            self.allreduce,
        )

    def broadcast_object(self, obj: Any, root_rank: int = 0, name: str | None = None, **options: Any) -> Any:
        refuse_options(options)
        if root_rank != self.rank():
            message = f"Rank {root_rank} is not traced, so what it broadcasts is taken to equal this rank's object."
            tracer.assume("distributed", message, location(), warning=True)
        return obj

    def broadcast_parameters(self, params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
        leaves = tree_leaves(list(params.values() if isinstance(params, Mapping) else params))
        self.synchronize([self.broadcast_async_(leaf, root_rank) for leaf in leaves if isinstance(leaf, torch.Tensor)])

    def broadcast_optimizer_state(self, optimizer: torch.optim.Optimizer, root_rank: int, model: Any = None) -> None:
        """Horovod makes a new optimizer's state by an empty update. Here the first true one makes it."""
        self.broadcast_parameters(list(optimizer.state.values()), root_rank)
