"""A stand-in for PyTorch/XLA on one device. Its tensors are the virtual device's, and it marks where graphs run."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._native import tracer
from .._native.source import location
from .._patching.patches import Patches
from .absent import Contents, refuse
from .weights import warn_of_ignored_option

VERSION = "2.8.0"  # whose interface the stand-in has


def _device(index: int | None = None, *_: Any, **__: Any) -> torch.device:
    if index:
        refuse(f"XLA's device {index}")
    return torch.device("cuda", 0)


def _run_graph() -> None:
    tracer.launch_foreign(tracer.GRAPH_CUT, (), ())


def _wait(*_: Any, **__: Any) -> None:
    torch.cuda.synchronize()


def _nothing(*_: Any, **__: Any) -> None:
    return None


class _Steps:
    def __init__(self) -> None:
        self._closures: list[Callable[[], object]] = []

    def add_closure(self, closure: Callable[..., object], args: Any = (), run_async: bool = False) -> None:
        if not run_async:  # in a thread of its own, it would not hold up the step
            self._closures.append(functools.partial(closure, *args))

    def sync(self, wait: bool = False, reset_scope: bool = True) -> None:
        _run_graph()
        if wait:
            _wait()
        while self._closures:
            self._closures.pop(0)()

    def optimizer_step(
        self, optimizer: torch.optim.Optimizer, barrier: bool = False, optimizer_args: Any = None, **_: Any
    ) -> Any:
        loss = optimizer.step(**(optimizer_args or {}))
        if barrier:
            self.sync()
        return loss

    def compile(self, f: Callable[..., Any] | None = None, *_: Any, **__: Any) -> Any:
        """Unlike torch.compile, this still traces the function at each call."""

        @contextlib.contextmanager
        def one_graph() -> Iterator[None]:
            self.sync()
            yield
            self.sync()

        return one_graph() if f is None else one_graph()(f)


class _DeviceLoader:
    def __init__(
        self, steps: _Steps, loader: Iterable[Any], device: Any, batches_per_execution: int = 1, **_: Any
    ) -> None:
        self._steps, self._loader, self._every = steps, loader, batches_per_execution

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(self._loader):
            if number % self._every == 0:
                self._steps.sync()
            yield tree_map_only(torch.Tensor, lambda tensor: tensor.cuda(non_blocking=True), batch)
        self._steps.sync()

    def per_device_loader(self, _device: Any) -> Iterator[Any]:
        return iter(self)


class _SampleGenerator:
    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._count = data, sample_count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (self._data for _ in range(self._count))


class _RateTracker:
    def __init__(self, smooth_factor: float | None = None) -> None:
        self._start, self._count = time.time(), 0.0

    def add(self, count: float) -> None:
        self._count += count

    def rate(self) -> float:
        return self._count / max(time.time() - self._start, 1e-9)

    global_rate = rate


def _compiled_graph(graph: Callable[..., Any], _inputs: Any) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        _run_graph()  # whatever made its inputs
        tracer.set_in_graph(True)
        try:
            return graph(*args)
        finally:
            tracer.set_in_graph(False)
            _run_graph()

    return run


def _spawn(fn: Callable[..., Any], args: Any = (), nprocs: int | None = None, **_: Any) -> None:
    if nprocs not in (None, 1):
        refuse(f"{nprocs} XLA processes")
    fn(0, *args)


def _autocast(device: Any = None, enabled: bool = True, dtype: torch.dtype | None = None, **options: Any) -> Any:
    return torch.autocast("cuda", dtype or torch.bfloat16, enabled, **options)


def contents(patches: Patches) -> Contents:
    tracer.assume("library", f"A stand-in took the place of PyTorch/XLA {VERSION}, with one device.", location())
    for name in "XLA_USE_BF16", "XLA_DOWNCAST_BF16":
        if os.environ.get(name, "0") != "0":
            warn_of_ignored_option(name, "float32 tensors keep their size")
    if torch.cuda.device_count() > 1:
        refuse("PyTorch/XLA on several devices")
    patches.wrap(torch.autocast, "__init__", _autocast_for_xla)
    steps = _Steps()
    loader = functools.partial(_DeviceLoader, steps)
    one, zero = (lambda *_, **__: 1), (lambda *_, **__: 0)
    model = {
        "xla_device": _device,
        "mark_step": steps.sync,
        "optimizer_step": steps.optimizer_step,
        "add_step_closure": steps.add_closure,
        "wait_device_ops": _wait,
        "master_print": lambda *args, fd=None, local=False, flush=False: print(*args, file=fd, flush=flush),
        "is_master_ordinal": lambda *_, **__: True,
        "xrt_world_size": one,
        "RateTracker": _RateTracker,
        "set_rng_state": lambda seed, device=None: torch.cuda.manual_seed(seed),
        "save": lambda data, file, *_, **__: torch.save(data, file),
        "all_reduce": lambda _kind, inputs, *_, **__: inputs,
        "mesh_reduce": lambda _tag, data, reduce: reduce([data]),
        "xla_device_hw": lambda *_: "TPU",
        "REDUCE_SUM": "sum",
        **dict.fromkeys(("get_ordinal", "get_local_ordinal"), zero),
        **dict.fromkeys(("rendezvous", "reduce_gradients"), _nothing),
    }
    runtime = {"device_type": lambda: "TPU", "initialize_cache": _nothing, "is_spmd": lambda: False}
    runtime |= dict.fromkeys(("global_ordinal", "local_ordinal", "process_index"), zero)
    runtime |= dict.fromkeys(
        ("world_size", "global_device_count", "local_device_count", "global_runtime_device_count"), one
    )
    return {
        "torch_xla": {
            "__version__": VERSION,
            "device": _device,
            "devices": lambda: [_device()],
            "device_count": one,
            "sync": steps.sync,
            "compile": steps.compile,
            "step": steps.compile,
            "launch": lambda fn, args=(), **_: _spawn(fn, args),
            "manual_seed": model["set_rng_state"],
        },
        "torch_xla.runtime": runtime,
        "torch_xla.amp": {"autocast": _autocast},
        "torch_xla.core": {},
        "torch_xla.core.xla_model": model,
        "torch_xla.core.dynamo_bridge": {"extract_compiled_graph": _compiled_graph},
        "torch_xla.distributed": {},
        "torch_xla.distributed.parallel_loader": {"MpDeviceLoader": loader, "ParallelLoader": loader},
        "torch_xla.distributed.xla_multiprocessing": {"spawn": _spawn},
        "torch_xla.utils": {},
        "torch_xla.utils.utils": {"SampleGenerator": _SampleGenerator},
        "torch_xla.debug": {},
        "torch_xla.debug.metrics": dict.fromkeys(("metrics_report", "short_metrics_report"), str)
        | {"clear_all": _nothing},
    }


def _autocast_for_xla(
    create: Callable[..., None], self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if device_type == "xla":
        device_type, dtype = "cuda", dtype or torch.bfloat16
    create(self, device_type, dtype, *args, **kwargs)
