"""flash-attn works whether or not it is installed, since building it takes a GPU toolchain: called directly, or through
transformers."""

import functools
import importlib.abc
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

from .._native import tracer
from .._patching.patches import Patches
from . import flash_functions
from .transformers.loading import is_supported

VERSION = "2.8.3"  # whose interface the stand-in has
HOPPER = 9
PACKAGE, INTERFACE, THIRD = "flash_attn", "flash_attn.flash_attn_interface", "flash_attn_interface"


def _functions(version: int) -> dict[str, Callable[..., Any]]:
    return {
        function.__name__: function if version == 2 else functools.partial(function, version=version)
        for function in flash_functions.ATTENTION
    }


def _contents_of(name: str) -> dict[str, Any] | None:
    if name == PACKAGE:
        return {"__version__": VERSION, **_functions(2)}
    if name == INTERFACE:
        return _functions(2)
    if name == "flash_attn.bert_padding":
        return {function.__name__: function for function in flash_functions.PADDING}
    if name == THIRD and torch.cuda.get_device_capability()[0] == HOPPER:
        return _functions(3)
    return {} if name == "flash_attn_2_cuda" else None  # the package can be installed without its kernels


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Comes after the other finders, and answers only an import: a library that merely looks for the package would go
    on to ask for parts of it that are not here."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(PACKAGE) or sys._getframe(2).f_code.co_name != "_find_and_load_unlocked":
            return None
        return None if _contents_of(name) is None else ModuleSpec(name, self, is_package=name == PACKAGE)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_contents_of(module.__name__) or {})
        self._patches.callback(sys.modules.pop, module.__name__, None)
        if module.__name__ in (PACKAGE, THIRD) and PathFinder.find_spec(module.__name__) is None:
            tracer.assume("attention", f"{module.__name__} is not installed here, and is taken to be where the GPU is.")


def _patch_installed(patches: Patches, module: ModuleType) -> None:
    for name, function in _functions(3 if module.__name__ == THIRD else 2).items():
        patches.set(module, name, function)


def _version_in(implementation: str) -> int:
    """As in "flash_attention_3" or "kernels-community/flash-attn2"."""
    match = re.search(r"(?:attention_|attn)([234])", implementation)
    return int(match[1]) if match else 2


def _patch_loading(patches: Patches, utilities: ModuleType) -> None:
    def load(implementation: str | None, *_: Any, **__: Any) -> tuple[Any, ...]:
        functions = _functions(_version_in(implementation or ""))
        with_cache = [functions["flash_attn_with_kvcache"]] if hasattr(utilities, "_flash_with_kvcache_fn") else []
        padding = flash_functions.pad_input, flash_functions.unpad_input
        return functions["flash_attn_func"], functions["flash_attn_varlen_func"], *with_cache, *padding

    patches.set(utilities, "_lazy_imports", load)
    patches.set(utilities, "_loaded_implementation", None)


def _patch_choice(patches: Patches, modeling: ModuleType) -> None:
    """Neither the package nor a kernel from the Hub is looked for."""

    def choose_flash(choose: Any, model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if "flash" in (attn_implementation or "") and model._supports_flash_attn:
            tracer.assume("attention", "PyTorch's own build of flash attention stands in for the one asked for.")
            return f"flash_attention_{_version_in(attn_implementation or '')}"
        return choose(model, attn_implementation, *args, **kwargs)

    if is_supported():
        patches.wrap(modeling.PreTrainedModel, "_check_and_adjust_attn_implementation", choose_flash)


def offer_stand_ins(patches: Patches) -> None:
    stand_ins = _StandIns(patches)
    sys.meta_path.append(stand_ins)
    patches.callback(sys.meta_path.remove, stand_ins)


PATCHES: dict[str, Callable[[Patches, ModuleType], None]] = {
    **dict.fromkeys((INTERFACE, PACKAGE, THIRD), _patch_installed),
    "transformers.modeling_flash_attention_utils": _patch_loading,
    "transformers.modeling_utils": _patch_choice,
}
