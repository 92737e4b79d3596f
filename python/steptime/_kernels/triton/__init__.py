"""Triton kernels that people write are never compiled here. Their Python is run for the work that it would do."""

import functools
from types import ModuleType
from typing import Any

from ..._patching.imports import when_imported
from ..._patching.patches import Patches


def _launch(kernel: Any, *args: Any, grid: Any = None, warmup: bool = False, **kwargs: Any) -> None:
    if not warmup:
        from .launches import record_launch  # it imports Triton

        record_launch(kernel, grid, args, kwargs)


def _launch_first_configuration(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    tuner.best_config = tuner.configs[0]
    kwargs |= tuner.best_config.kwargs
    if tuner.best_config.pre_hook is not None:  # it may set a descriptor's tiles
        tuner.best_config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs)
    return tuner.fn.run(*args, **kwargs)


def _watch(patches: Patches, triton: ModuleType) -> None:
    patches.set(triton.runtime.JITFunction, "run", _launch)
    patches.set(triton.runtime.Autotuner, "run", _launch_first_configuration)


def watch_triton(patches: Patches) -> None:
    when_imported(patches, "triton", functools.partial(_watch, patches))
