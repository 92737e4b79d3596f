"""Shows the tracer what an offloaded DTensor computes on its shard, which is a plain tensor on the host."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._native import tracer


class _ThroughTheInterceptor(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it goes first, and its calls come back here
        if torch._C._len_torch_dispatch_stack() > 0 or set(types) - {torch.Tensor}:  # such as its fake tensors
            return func(*args, **(kwargs or {}))
        with torch._C._SetExcludeDispatchKeyGuard(tracer.INTERCEPTOR_KEY.highestPriorityTypeId(), False):
            return func(*args, **(kwargs or {}))


_MODE = _ThroughTheInterceptor()  # it must outlive its popping, or torch 2.10 uses it once it is freed


def _watch(watching: bool) -> None:
    if watching:
        torch._C._push_on_torch_dispatch_stack(_MODE)
    else:
        torch._C._pop_torch_dispatch_stack(None)


watch_host_subclass = tracer.SubclassWatcher(_watch)
