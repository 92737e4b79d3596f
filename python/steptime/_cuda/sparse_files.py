"""Writes checkpoints with holes in the place of large tensors, whose values are made up anyway."""

import io
import json
import os
import shutil
import subprocess
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._native import tracer
from .._patching.imports import when_imported
from .._patching.patches import Patches

# A model smaller than this on the GPU is saved in full.
LARGE_MODEL_BYTES = 256 << 20
# Random number states, step counts and the like are below this, and must load again intact.
LARGE_TENSOR_BYTES = 256 << 10


def _is_large() -> bool:
    return bool(tracer.allocated_bytes() > LARGE_MODEL_BYTES)


def _write_safetensors(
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
    with open(path, "wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for offset, tensor in small:
            file.seek(start + offset)
            file.write(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        file.truncate(start + end)


def _patch_safetensors(patches: Patches, module: ModuleType) -> None:
    type_names = {dtype: name for name, dtype in module._TYPES.items() if name != "F4"}

    def is_plain(tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.dtype in type_names and tensor.is_contiguous()

    def save_file(save: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> None:
        if _is_large() and all(map(is_plain, tensors.values())):
            getattr(module, "_evaluate_tensors_for_save", lambda _: None)(tensors)  # it refuses shared memory
            return _write_safetensors(filename, tensors, metadata, type_names)
        return save(tensors, filename, metadata, **options)

    patches.wrap_everywhere(module, "save_file", save_file)


def _patch_archive_writer(patches: Patches) -> None:
    """torch.save, torch.export.save and torch.package all write through this class."""
    writer_type: Any = torch._C.PyTorchFileWriter
    plain_initialise, plain_write = writer_type.__init__, writer_type.write_record
    sparse_writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def initialise(writer: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        plain_initialise(writer, target, *args, **kwargs)
        if isinstance(target, str | bytes | os.PathLike):
            allows_holes = os.path.isfile(target)
        else:  # buffers in memory are left whole: they may carry real data to another process
            allows_holes = (
                isinstance(getattr(target, "raw", target), io.FileIO) and target.seekable() and "a" not in target.mode
            )
        if allows_holes and _is_large():
            sparse_writers.add(writer)

    def write_record(writer: Any, name: str, data: Any, size: int) -> None:
        if size > LARGE_TENSOR_BYTES and torch.is_storage(data) and writer in sparse_writers:
            writer.write_record_metadata(name, size)
        else:
            plain_write(writer, name, data, size)

    patches.set(writer_type, "__init__", initialise)
    patches.set(writer_type, "write_record", write_record)


def _copy_file(copy: Callable[..., Any], src: Any, dst: Any, **options: Any) -> Any:
    """As for the copy that a script keeps of its best checkpoint."""
    has_holes = os.path.isfile(src) and not os.path.islink(src) and os.stat(src).st_size > 1024 * os.stat(src).st_blocks
    if not has_holes or os.path.isdir(dst) or (os.path.exists(dst) and os.path.samefile(src, dst)):
        return copy(src, dst, **options)
    open(dst, "wb").close()  # for Python's own errors
    subprocess.run(["cp", "--sparse=always", "--", src, dst], check=True)
    return dst


def leave_holes_in_checkpoints(patches: Patches) -> None:
    """Otherwise one checkpoint of a large model would fill the scratch disk."""
    _patch_archive_writer(patches)
    patches.wrap(shutil, "copyfile", _copy_file)
    when_imported(patches, "safetensors.torch", lambda module: _patch_safetensors(patches, module))
