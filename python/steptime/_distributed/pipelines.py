"""torch.distributed.pipelining runs as it is. Its ranks start together, and a schedule's step counts as one pass."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._native import tracer
from .._native.core import InputError
from .._native.source import location
from .._patching.imports import when_imported
from .._patching.patches import Patches
from .._watch.hooks import StepHooks
from .ranks import Ranks


def run_pipelines(patches: Patches, hooks: StepHooks, ranks: Ranks | None) -> None:
    def create_stage(create: Callable[..., None], stage: Any, *args: Any, **kwargs: Any) -> None:
        if ranks is None and torch.distributed.get_world_size() > 1:
            raise InputError(
                f"{location() or 'the model'} uses a pipeline schedule, whose ranks differ, and VirtualGpu is rank 0 "
                "alone; give the script to `steptime estimate`"
            )
        create(stage, *args, **kwargs)
        for rank in torch.distributed.get_process_group_ranks(stage.group or torch.distributed.group.WORLD):
            if rank != torch.distributed.get_rank():
                tracer.meet_peer(rank)

    def step(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with hooks.one_forward_pass(may_train=True):
            return run(*args, **kwargs)

    def patch(schedules: ModuleType) -> None:
        patches.wrap(schedules._PipelineStageBase, "__init__", create_stage)
        for kind in schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti:
            patches.wrap(kind, "step", step)

    when_imported(patches, "torch.distributed.pipelining.schedules", patch)
