"""generate() is timed token by token."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ... import _tracer
from ..._hooks import StepHooks
from ..._patches import Patches
from ..._source import location


def _adjust_if_possible(adjust: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(OSError, TypeError):  # a model given by its config alone has no files
        adjust(*args, **kwargs)


def patch(patches: Patches, hooks: StepHooks, generation: ModuleType) -> None:
    generate = generation.GenerationMixin.generate
    check_for_stop = generation.StoppingCriteriaList.__call__
    check_for_end = generation.EosTokenCriteria.__call__
    tokens = 0

    @functools.wraps(generate)
    def timed_generate(*args: Any, **kwargs: Any) -> Any:
        nonlocal tokens
        tokens = 0
        _tracer.assume("value", "No sequence ends early: generate() runs to its length limit.", location())
        with hooks.one_forward_pass():
            _tracer.mark_token(0)
            return generate(*args, **kwargs)

    def after_each_token(*args: Any, **kwargs: Any) -> Any:
        nonlocal tokens
        tokens += 1
        _tracer.mark_token(tokens)
        return check_for_stop(*args, **kwargs)

    if check_beams := getattr(generation.GenerationMixin, "_check_early_stop_heuristic", None):

        def beams_can_improve(*args: Any, **kwargs: Any) -> Any:
            return check_beams(*args, **kwargs).fill_(True)

        patches.set(generation.GenerationMixin, "_check_early_stop_heuristic", staticmethod(beams_can_improve))
    if hasattr(generation.GenerationMixin, "adjust_generation_fn"):
        patches.wrap(generation.GenerationMixin, "adjust_generation_fn", _adjust_if_possible)
    patches.set(generation.GenerationMixin, "generate", timed_generate)
    patches.set(generation.StoppingCriteriaList, "__call__", after_each_token)
    patches.set(
        generation.EosTokenCriteria,
        "__call__",
        lambda *args, **kwargs: check_for_end(*args, **kwargs).zero_(),
    )
