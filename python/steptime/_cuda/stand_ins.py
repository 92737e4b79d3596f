"""Features that the virtual GPU does not model: each is run another way and reported."""

from typing import Any

import torch

from .._native import tracer
from .._native.source import location
from .._patching.patches import Patches


def _keep_padding(*_: Any) -> bool:
    tracer.assume(
        "nested",
        "nn.TransformerEncoder would skip padded positions here with nested tensors; all positions are counted.",
        location(),
    )
    return False


def install_stand_ins(patches: Patches) -> None:
    # Higher-order operators, such as flex_attention, dispatch in Python and know nothing of the tracer's key.
    compute = torch._ops._compute_keyset
    patches.set(torch._ops, "_compute_keyset", lambda *args: compute(*args) - tracer.INTERCEPTOR_KEY)
    patches.set(torch, "_nested_tensor_from_mask_left_aligned", _keep_padding)
