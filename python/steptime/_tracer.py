"""The C++ tracer, as python/binding/tracer_binding.cpp exports it. Importing this loads torch."""

import ctypes
import enum
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_uint8, c_uint64, c_void_p

import torch

from ._build import tracer_library
from ._core import declare, encode


class StepRule(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    OPTIMIZER = 2
    MARKER = 3


class WatchState(enum.IntEnum):
    FINDING_STEPS = 0
    CONFIRMING = 1
    LOOKING_AHEAD = 2
    TRYING_BATCHES = 3
    DONE = 4


class Directive(enum.IntEnum):
    GO_ON = 0
    READ_AHEAD = 1
    TRY_BATCH = 2
    STOP = 3


class Role(enum.IntEnum):
    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER_STATE = 2
    OTHER = 6


class OptimizerKind(enum.IntEnum):
    """LaunchSite::Kind in C++."""

    OTHER = -1
    ADAM = 2
    SGD = 3


NO_MODULE = -1
RECOMPUTED = -1  # in place of a batch size, for a module called during backward
FRONT_KEY = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("TESTING_ONLY_GenericMode"))  # front_key in C++
Locator = ctypes.CFUNCTYPE(c_void_p)

# These calls are short, so they keep Python's lock.
_library = ctypes.PyDLL(str(tracer_library()))
enter = declare(_library, "enter", c_char_p, c_char_p, Locator)
leave = declare(_library, "leave", None)
set_default_generator = declare(_library, "set_default_generator", None, c_void_p)
explain_raw_reads = declare(_library, "explain_raw_reads", None)
begin_explicit_steps = declare(_library, "begin_explicit_steps", None)
end_explicit_steps = declare(_library, "end_explicit_steps", None)
most_explicit_steps = declare(_library, "most_explicit_steps", c_int)
finish = declare(_library, "finish", c_char_p, c_char_p, c_char_p, POINTER(c_void_p))
add_module = declare(_library, "add_module", c_int)
name_module = declare(_library, "name_module", None, c_int, c_char_p)
enter_module = declare(_library, "enter_module", None, c_int, c_int64)
describe_input = declare(_library, "describe_input", None, c_int64, c_char_p, c_bool, c_int64)
leave_module = declare(_library, "leave_module", None)
expect = declare(_library, "expect", None, c_int)
expect_optimizer = declare(_library, "expect_optimizer", None, c_uint64)
begin_optimizer = declare(_library, "begin_optimizer", None, c_int, c_char_p)
label = declare(_library, "label", None, c_void_p, c_int, c_int)
has_values = declare(_library, "has_values", c_bool, c_void_p)
add_allocator_settings = declare(_library, "add_allocator_settings", None, c_char_p)
note_batch = declare(_library, "note_batch", None, c_char_p, c_int, c_double, c_int64, c_bool)
set_loading_data = declare(_library, "set_loading_data", None, c_bool)
SubclassWatcher = ctypes.CFUNCTYPE(None, c_bool)
set_subclass_watcher = declare(_library, "set_subclass_watcher", None, SubclassWatcher)
watch = declare(_library, "watch", None, c_bool, c_uint64, c_bool, c_double)
watch_state = declare(_library, "watch_state", c_uint8)
stop_watching = declare(_library, "stop_watching", None)
heartbeats = declare(_library, "heartbeats", c_uint64)
before_sleep = declare(_library, "before_sleep", c_uint8, c_double)
add_loader = declare(_library, "add_loader", c_int, c_int64, c_bool, c_bool, c_bool)
before_batch = declare(_library, "before_batch", c_uint8, c_int, c_bool)
add_batch = declare(_library, "add_batch", None, c_int, c_int64, c_int64, c_int64)
end_epoch = declare(_library, "end_epoch", None, c_int)
end_look = declare(_library, "end_look", None, c_int)
needs_batch = declare(_library, "needs_batch", c_bool, c_int, c_int64)
size_to_try = declare(_library, "size_to_try", c_int64, c_int)
boundary = declare(_library, "boundary", c_uint8, c_int, c_uint64)
override = declare(_library, "override", None, c_char_p, c_double)
read_gpu_property = declare(_library, "read_gpu_property", None, c_char_p)
can_use_attention = declare(_library, "can_use_attention", c_char_p, c_int, *[c_void_p] * 4, c_double, c_bool, c_bool)
allocated_bytes = declare(_library, "allocated_bytes", c_int64)
launches = declare(_library, "launches", c_uint64)
gpu_used = declare(_library, "gpu_used", c_bool)
resize_storage = declare(_library, "resize_storage", c_char_p, c_void_p, c_int64)
leave_unfilled = declare(_library, "leave_unfilled", c_char_p, c_void_p)
skip_host_arithmetic = declare(_library, "skip_host_arithmetic", c_bool, c_bool)
mark_token = declare(_library, "mark_token", None, c_int)
launch_foreign = declare(_library, "launch_foreign", c_char_p, c_char_p, POINTER(c_void_p), c_int, POINTER(c_double))
launch_fused = declare(
    _library, "launch_fused", c_char_p, c_char_p, POINTER(c_void_p), c_int, c_int, c_char_p, POINTER(c_double)
)
count_host_calls = declare(_library, "count_host_calls", None, c_int)
note_compiled_code = declare(_library, "note_compiled_code", None, c_bool)
set_compiling = declare(_library, "set_compiling", None, c_bool)
set_in_graph = declare(_library, "set_in_graph", None, c_bool)
expect_capture = declare(_library, "expect_capture", None)
begin_capture = declare(_library, "begin_capture", c_char_p)
end_capture = declare(_library, "end_capture", c_char_p, POINTER(c_int), POINTER(c_int64))
replay = declare(_library, "replay", c_char_p, c_int)
set_world = declare(_library, "set_world", None, c_int, c_int)
serve_ranks = declare(_library, "serve_ranks", c_int, c_char_p, c_int)
open_mail = declare(_library, "open_mail", c_char_p, c_char_p, c_int)
close_mail = declare(_library, "close_mail", None, c_bool)
other_ranks_have_ended = declare(_library, "other_ranks_have_ended", c_bool)
meet_peer = declare(_library, "meet_peer", c_bool, c_int)
has_traced_peers = declare(_library, "has_traced_peers", c_bool)
declare_step = declare(_library, "declare_step", None, c_char_p, c_int, c_int64, c_int64, c_char_p, POINTER(c_int64))
position = declare(_library, "position", c_uint64)
repeat = declare(_library, "repeat", None, c_uint64, c_int)
add_group = declare(_library, "add_group", c_char_p, c_char_p, POINTER(c_int64), c_int)
coverage = declare(_library, "coverage", c_char_p, c_char_p, c_char_p)
_assume = declare(_library, "assume", None, c_char_p, c_char_p, c_char_p, c_bool)


def assume(kind: str, message: str, location: str = "", *, warning: bool = False) -> None:
    _assume(encode(kind), encode(message), encode(location), warning)
