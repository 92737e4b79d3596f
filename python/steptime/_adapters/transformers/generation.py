"""generate() is timed token by token."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._native import tracer
from ..._native.source import location
from ..._patching.patches import Patches
from ..._watch.hooks import StepHooks


def _adjust_if_possible(adjust: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(OSError, TypeError):  # a model given by its config alone has no files
        adjust(*args, **kwargs)


def _can_always_improve(check: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return check(*args, **kwargs).fill_(True)


def patch(patches: Patches, hooks: StepHooks, generation: ModuleType) -> None:
    tokens = 0

    def timed_generate(generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal tokens
        tokens = 0
        tracer.assume("value", "No sequence ends early: generate() runs to its length limit.", location())
        with hooks.one_forward_pass():
            tracer.mark_token(0)
            return generate(*args, **kwargs)

    def after_each_token(check_for_stop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal tokens
        tokens += 1
        tracer.mark_token(tokens)
        return check_for_stop(*args, **kwargs)

    mixin = generation.GenerationMixin
    if hasattr(mixin, "_check_early_stop_heuristic"):  # of beam search
        patches.wrap(mixin, "_check_early_stop_heuristic", _can_always_improve)
    if hasattr(mixin, "adjust_generation_fn"):
        patches.wrap(mixin, "adjust_generation_fn", _adjust_if_possible)
    patches.wrap(mixin, "generate", timed_generate)
    patches.wrap(generation.StoppingCriteriaList, "__call__", after_each_token)
    patches.wrap(generation.EosTokenCriteria, "__call__", lambda check, *args, **kwargs: check(*args, **kwargs).zero_())
