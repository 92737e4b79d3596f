"""Writes checkpoints with holes in the place of large tensors, whose values are made up anyway."""

import _io
import json
from typing import Any

import torch

# A model smaller than this on the GPU is saved in full.
LARGE_MODEL_BYTES = 256 << 20
# Random number states, step counts and the like are below this, and must load again intact.
LARGE_TENSOR_BYTES = 256 << 10


def write_safetensors(
    path: Any,
    tensors: dict[str, torch.Tensor],
    metadata: dict[str, str] | None,
    type_names: dict[torch.dtype, str],
) -> None:
    """Unlike the library, this does not first copy every tensor to host memory."""
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    small: list[tuple[int, torch.Tensor]] = []
    end = 0
    # The widest types come first, which keeps every tensor aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        size = tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": type_names[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [end, end + size],
        }
        if 0 < size <= LARGE_TENSOR_BYTES:
            small.append((end, tensor))
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with _io.open(path, "wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for offset, tensor in small:
            file.seek(start + offset)
            file.write(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        file.truncate(start + end)
