"""Tells the guard of the savers that open files in native code, or that are given an open file."""

import _io
import importlib
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._core import checked
from . import native, sparse
from .native import Purpose
from .replacements import Function, Replacements


def _optional(name: str) -> Any:
    """Import a library now, since the script may import it later. None if it is missing or broken."""
    try:
        return importlib.import_module(name)
    except Exception:
        return None


def _as_saver(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if callable(getattr(type(value), "fileno", None)):
                native.reconsider(value, Purpose.SAVER)
        with native.opening_for(Purpose.SAVER):
            return original(*args, **kwargs)

    return call


def _replace_archive_writer(replacements: Replacements, is_large: Callable[[], bool]) -> None:
    """torch.save, torch.export.save and torch.package all write through this class."""
    writer_type: Any = torch._C.PyTorchFileWriter
    original_initialise, original_write = _as_saver(writer_type.__init__), writer_type.write_record
    sparse_writers: weakref.WeakSet[Any] = weakref.WeakSet()

    def initialise(writer: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        original_initialise(writer, target, *args, **kwargs)
        if isinstance(target, str | bytes | os.PathLike):
            allows_holes = os.path.isfile(target)
        else:  # buffers in memory are left whole: they may carry real data to another process
            is_plain = isinstance(getattr(target, "raw", target), _io.FileIO) and "a" not in target.mode
            allows_holes = is_plain and native.reconsider(target, Purpose.SAVER)
        if allows_holes and is_large():
            sparse_writers.add(writer)

    def write_record(writer: Any, name: str, data: Any, size: int) -> None:
        if size > sparse.LARGE_TENSOR_BYTES and torch.is_storage(data) and writer in sparse_writers:
            writer.write_record_metadata(name, size)
        else:
            original_write(writer, name, data, size)

    replacements.method(writer_type, "__init__", initialise)
    replacements.method(writer_type, "write_record", write_record)


def _replace_safetensors(replacements: Replacements, is_large: Callable[[], bool]) -> None:
    if (for_torch := _optional("safetensors.torch")) is None:
        return
    original_serialize, original_save = _optional("safetensors").serialize_file, for_torch.save_file
    type_names = {dtype: name for name, dtype in getattr(for_torch, "_TYPES", {}).items() if name != "F4"}
    check = getattr(for_torch, "_evaluate_tensors_for_save", lambda tensors: None)

    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """The library renames its draft by a system call of its own, so it must be given the slot's real path."""
        if os.path.isdir(os.path.dirname(filename) or "."):  # else it has its own error
            with _io.open(filename, "wb") as file:
                filename = native.real_path_of(file)
        return original_serialize(tensor_dict, filename, *args, **kwargs)

    def is_plain(tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.dtype in type_names and tensor.is_contiguous()

    def save_file(tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> Any:
        if is_large():
            check(tensors)
            if all(map(is_plain, tensors.values())):
                return sparse.write_safetensors(filename, tensors, metadata, type_names)
        return original_save(tensors, filename, metadata, **options)

    replacements.function(original_serialize, _as_saver(serialize_file))
    replacements.function(original_save, _as_saver(save_file))


def _share_file_stores(replacements: Replacements) -> None:
    """Real ranks meet in one file, which all of them write. A real run would change an existing one too."""
    if (store := getattr(torch.distributed, "FileStore", None)) is None:
        return
    original = store.__init__

    def initialise(self: Any, file_name: str, *args: Any, **kwargs: Any) -> None:
        checked(native.adopt(os.fsencode(file_name)))
        original(self, file_name, *args, **kwargs)

    replacements.method(store, "__init__", initialise)


def replace_savers(replacements: Replacements, gpu_bytes: Callable[[], int]) -> None:
    def is_large() -> bool:
        return gpu_bytes() > sparse.LARGE_MODEL_BYTES

    compiled: Any = torch._C
    functions = (
        (torch.serialization, "_legacy_save"),
        (_optional("torch.jit._serialization"), "save"),
        *((compiled, name) for name in ("_save_jit_module", "_save_mobile_module", "_save_parameters")),
        *((_optional("numpy"), name) for name in ("save", "savez", "savez_compressed")),
    )
    methods = (
        (compiled.ScriptModule, "save"),
        (compiled.ScriptModule, "_save_for_mobile"),
        (compiled.ScriptFunction, "save"),
        (compiled.Graph, "_export_onnx"),
        (getattr(_optional("h5py"), "File", None), "__init__"),
    )
    for module, name in functions:
        if hasattr(module, name):
            replacements.function(getattr(module, name), _as_saver(getattr(module, name)))
    for owner, name in methods:
        if owner is not None and hasattr(owner, name):
            replacements.method(owner, name, _as_saver(getattr(owner, name)))
    _replace_archive_writer(replacements, is_large)
    _replace_safetensors(replacements, is_large)
    _share_file_stores(replacements)
