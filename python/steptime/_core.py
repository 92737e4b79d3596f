"""The torch-free C++ library, as python/binding/core_binding.cpp exports it."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

NATIVE = Path(__file__).resolve().parent / "native"
CORE_LIBRARY = NATIVE / "lib" / "libsteptime_core.so"


class InputError(ValueError):
    """A fault in what was supplied: an unknown GPU, a broken file, a step that the GPU cannot run."""


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def checked(reply: bytes) -> str:
    """The text of a reply (see python/binding/c_call.h), or the error that it holds."""
    text = reply[1:].decode(errors="replace")
    if reply.startswith(b"k"):
        return text
    raise InputError(text) if reply.startswith(b"i") else RuntimeError(text)


def declare(source: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = source[f"steptime_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


library = ctypes.CDLL(str(CORE_LIBRARY))
find_gpu = declare(library, "find_gpu", c_char_p, c_char_p, c_int)
gpus_per_node = declare(library, "gpus_per_node", c_char_p, c_int, c_int)
triton_figures = declare(library, "triton_figures", c_char_p, c_char_p)
why_inductor_refuses = declare(library, "why_inductor_refuses", c_char_p, c_int, c_int)
model_options = declare(library, "model_options", c_char_p, c_char_p, c_int)
layers_by_stage = declare(library, "layers_by_stage", c_char_p, c_int64, c_int)
write_file = declare(library, "write_file", c_char_p, c_char_p, c_char_p)
explain_aborts = declare(library, "explain_aborts", None, c_char_p)
load_trace = declare(library, "load_trace", c_char_p, c_char_p, POINTER(c_void_p))
trace_json = declare(library, "trace_json", c_char_p, c_void_p)
free_trace = declare(library, "free_trace", None, c_void_p)
_OPTIONS = c_char_p, c_bool, c_int64, c_bool
_CLUSTER = c_char_p, c_double, c_char_p, c_char_p, c_double, c_double
_DEVICE_CHOICE = c_char_p, c_char_p, c_bool, c_char_p, *_CLUSTER
estimate = declare(library, "estimate", c_char_p, c_void_p, c_char_p, *_OPTIONS, *_DEVICE_CHOICE, POINTER(c_void_p))
report_json = declare(library, "report_json", c_char_p, c_void_p)
report_text = declare(library, "report_text", c_char_p, c_void_p)
free_report = declare(library, "free_report", None, c_void_p)
