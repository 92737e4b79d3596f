"""apex.parallel, over torch.distributed."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm

from ..._kernels.described import launch_sweep
from ..absent import refuse


class DistributedDataParallel(torch.nn.Module):
    """Unlike PyTorch's, it counts a bucket in elements, flattens it anew each time, and never sends buffers."""

    def __init__(
        self,
        module: torch.nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        *,
        allreduce_trigger_params: Iterable[torch.Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        prof: bool = False,
        **others: Any,
    ) -> None:
        super().__init__()
        others |= {
            "num_allreduce_streams": num_allreduce_streams > 1,
            "retain_allreduce_buffers": retain_allreduce_buffers,
        }
        for name in filter(others.get, others):
            refuse(f"the option {name} of apex.parallel.DistributedDataParallel")
        self.module, self.message_size, self.delay_allreduce = module, message_size, delay_allreduce
        self._triggers = None if allreduce_trigger_params is None else set(allreduce_trigger_params)
        self._in_fp32, self._averages, self._divisor = (
            allreduce_always_fp32,
            gradient_average,
            gradient_predivide_factor,
        )
        self._is_enabled, self._is_in_backward = True, False
        self._stream = torch.cuda.Stream()
        self._buckets: dict[torch.dtype, list[torch.Tensor]] = {}
        self._in_flight: list[torch.Tensor] = []  # their memory is not free until the pass ends
        for parameter in module.parameters():
            dist.broadcast(parameter.detach(), 0)
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def enable_allreduce(self) -> None:
        self._is_enabled = True

    def disable_allreduce(self) -> None:
        self._is_enabled = False

    def _on_gradient(self, parameter: Any) -> None:
        if not self._is_enabled:
            return
        if not self._is_in_backward:
            self._is_in_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        bucket = self._buckets.setdefault(parameter.dtype, [])
        bucket.append(parameter.grad)
        if not self.delay_allreduce and self._is_full(bucket, parameter):
            self._reduce(self._buckets.pop(parameter.dtype))

    def _is_full(self, bucket: list[torch.Tensor], latest: torch.Tensor) -> bool:
        if self._triggers is not None:
            return latest in self._triggers
        return sum(gradient.numel() for gradient in bucket) >= self.message_size

    def _finish(self) -> None:
        while self._buckets:
            self._reduce(self._buckets.popitem()[1])
        torch.cuda.current_stream().wait_stream(self._stream)
        self._in_flight.clear()
        self._is_in_backward = False

    @torch.no_grad()
    def _reduce(self, gradients: list[torch.Tensor]) -> None:
        flat = torch._utils._flatten_dense_tensors(gradients)
        self._in_flight.append(flat)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            sent = flat.float() if self._in_fp32 else flat
            if self._divisor != 1:
                sent.mul_(1 / self._divisor)
            dist.all_reduce(sent)
            if self._averages:
                sent.mul_(self._divisor / dist.get_world_size())
            if sent is not flat:
                flat.copy_(sent)
            launch_sweep("apex::unflatten", [flat], gradients, instructions=1)


class _NormAcrossRanks(torch.autograd.Function):
    """PyTorch's own reads the ranks' counts on the host, a sync in each layer that apex does not have."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: Any, bias: Any, norm: "SyncBatchNorm") -> torch.Tensor:
        channels = input.shape[1]
        mean, spread = torch.batch_norm_stats(input, norm.eps)
        statistics = torch.cat([mean, spread, mean.new_full((1,), input.numel() // channels)])[None]
        if dist.is_initialized():
            own, statistics = (
                statistics,
                statistics.new_empty(dist.get_world_size(norm.process_group), 2 * channels + 1),
            )
            dist.all_gather_into_tensor(statistics, own, norm.process_group)
        means, spreads, counts = statistics[:, :channels], statistics[:, channels:-1], statistics[:, -1]
        mean, spread = torch.batch_norm_gather_stats_with_counts(
            input, means, spreads, norm.running_mean, norm.running_var, norm.momentum or 0.0, norm.eps, counts
        )
        ctx.save_for_backward(input, mean, spread, weight, counts.int())
        ctx.group = norm.process_group
        return torch.batch_norm_elemt(input, weight, bias, mean, spread, norm.eps)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        input, mean, spread, weight, counts = ctx.saved_tensors
        of_input, of_weight, of_bias, _ = ctx.needs_input_grad
        *sums, weight_gradient, bias_gradient = torch.batch_norm_backward_reduce(
            gradient, input, mean, spread, weight, of_input, of_weight, of_bias
        )
        input_gradient = None
        if of_input:
            if dist.is_initialized():
                dist.all_reduce(both := torch.cat(sums), group=ctx.group)
                sums = list(both.chunk(2))
            input_gradient = torch.batch_norm_backward_elemt(
                gradient, input, mean, spread, weight, sums[0], sums[1], counts
            )
        return input_gradient, weight_gradient if of_weight else None, bias_gradient if of_bias else None, None


class SyncBatchNorm(_BatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        if fuse_relu:
            refuse("the option fuse_relu of apex.parallel.SyncBatchNorm")
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group, self.channel_last = process_group, channel_last

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"batch norm needs 2 dimensions or more, not {input.dim()}")

    def forward(self, input: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        if z is not None:
            refuse("the argument z of apex.parallel.SyncBatchNorm")
        channels = -1 if self.channel_last else 1
        if not self.training and self.track_running_stats:
            return super().forward(input.movedim(channels, 1)).movedim(1, channels)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
        input = input.contiguous()  # apex's kernels know no other layout
        output: torch.Tensor = _NormAcrossRanks.apply(input.movedim(channels, 1), self.weight, self.bias, self)
        return output.movedim(1, channels)


def convert_syncbn_model(module: torch.nn.Module, process_group: Any = None, channel_last: bool = False) -> Any:
    if isinstance(module, _BatchNorm):
        settings = module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats
        norm = SyncBatchNorm(*settings, process_group, channel_last)
        norm._parameters, norm._buffers = module._parameters, module._buffers
        return norm
    for name, child in module.named_children():
        setattr(module, name, convert_syncbn_model(child, process_group, channel_last))
    return module


def create_syncbn_process_group(group_size: int) -> Any:
    return dist.new_subgroups(group_size)[0] if group_size else None


INTERFACE = DistributedDataParallel, SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group
