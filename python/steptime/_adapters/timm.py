"""Pretrained weights are not downloaded."""

import functools
from types import ModuleType

from .._hooks import StepHooks
from .._imports import when_imported
from .._patches import Patches
from .weights import note_no_weights


def _skip_weights(patches: Patches, builder: ModuleType) -> None:
    patches.set(builder, "load_pretrained", lambda model, *_, **__: note_no_weights(type(model).__name__))


def adapt(patches: Patches, _: StepHooks) -> None:
    when_imported(patches, "timm.models._builder", functools.partial(_skip_weights, patches))
