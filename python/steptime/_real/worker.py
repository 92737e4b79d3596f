"""The child process that times operators: see estimator/measure/worker.cpp. Arguments: SCRATCH FIRST SUSTAIN."""

import contextlib
import ctypes
import os
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

from .._native.core import InputError
from .._native.results import Trace

PARENT_DESCRIPTOR = 3
ONCE = -1.0


def _python_calls(device: str) -> Callable[[bytes, int], None]:
    import torch

    weight = torch.ones(1, device=device, requires_grad=True)

    def call(name: bytes, count: int) -> None:
        if name == b"python::view":
            for _ in range(count):
                weight.view(1, 1)
        else:
            for _ in range(count):
                torch.mul(weight, weight)

    return call


def _direct_calls() -> tuple[int | None, str]:
    """The function that calls cuBLASLt and cuDNN, or why there is none."""
    from .._native.build import direct_calls_library

    try:
        find = ctypes.CDLL(str(direct_calls_library())).steptime_direct_calls
    except (InputError, OSError) as error:
        return None, str(error)
    find.restype = ctypes.c_void_p
    return find(), ""


def time_operators(job: Trace, first: int, sustain: float, say: Callable[[bytes], object]) -> None:
    """Times the job's operators from `first` on, on the device that it names.

    `sustain` is how many seconds each runs back to back, or 0 for the usual sampling. With ONCE, each runs once, and
    its result is checked against the trace.
    """
    import torch

    from . import library

    document = job.to_dict()
    on_cpu = document["gpu"]["id"] == "cpu"
    namespaces = {operator["name"].partition("::")[0] for operator in document["operators"]}
    if "torchvision" in namespaces:
        with contextlib.suppress(ImportError):
            import torchvision  # noqa: F401  (it registers its operators)
    if on_cpu:
        torch.set_num_threads(document["gpu"]["sm_count"])
    else:
        torch.cuda.init()
        torch.cuda._sleep(1)  # an error in a callback would be lost, so it is called here first
    torch.manual_seed(0)
    direct, why_not = _direct_calls() if "cublaslt" in namespaces else (None, "")
    tools = library.TimingTools(
        spin=library.Spin(torch.cuda._sleep),
        python_calls=library.PythonCalls(_python_calls("cpu" if on_cpu else "cuda")),
        direct=direct,
        why_not_direct=why_not,
        say=library.Say(say),
    )
    library.time_operators(job._handle, first, sustain, tools)


def main() -> None:
    for ending in signal.SIGINT, signal.SIGPIPE:  # the loop is in C++, and must end with its parent
        signal.signal(ending, signal.SIG_DFL)
    os.set_inheritable(PARENT_DESCRIPTOR, False)
    warnings.simplefilter("ignore")
    scratch, first, sustain = sys.argv[1:]
    with open(PARENT_DESCRIPTOR, "wb") as parent:

        def say(line: bytes) -> None:
            parent.write(line + b"\n")
            parent.flush()

        try:
            time_operators(Trace.load(Path(scratch, "operators.json")), int(first), float(sustain), say)
        except (InputError, ImportError, RuntimeError) as error:
            Path(scratch, "input-error").write_text("cannot time operators: " + str(error).partition("\n")[0])
    os._exit(0)  # a ruined CUDA context cannot be shut down in good order
