"""One module for each outside library that needs help on the virtual GPU.

A module's PATCHES name the library's modules, each with the function that patches it when it is imported. A library
that cannot be installed without a GPU toolchain gets a stand-in instead.
"""

import functools

from .._patching.imports import when_imported
from .._patching.patches import Patches
from .._watch.hooks import StepHooks
from . import apex, bitsandbytes, deepspeed, diffusers, flash_attn, horovod, peft, torch_xla, vision
from .absent import offer
from .transformers import generation, loading


def adapt_libraries(patches: Patches, hooks: StepHooks) -> None:
    offer(patches, "apex", apex.contents, apex.is_needed)
    offer(patches, "horovod", horovod.contents)
    offer(patches, "torch_xla", torch_xla.contents)
    flash_attn.offer_stand_ins(patches)
    for adapter in flash_attn, bitsandbytes, deepspeed, diffusers, peft, vision, loading:
        for module, patch in adapter.PATCHES.items():
            when_imported(patches, module, functools.partial(patch, patches))
    when_imported(patches, "transformers.generation.utils", functools.partial(generation.patch, patches, hooks))
