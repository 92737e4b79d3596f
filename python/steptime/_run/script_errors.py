"""Tells what an exception that ended a script means, and shows it as Python would."""

import errno
import os
import resource
import sys
import traceback
from pathlib import Path

LEAST_SPARE_BYTES = 16 << 20
_WORKER_KILLED = "is killed by signal: Killed"  # a DataLoader's; nothing but the kernel does that


def _has_met_its_address_limit(error: Exception) -> bool:
    """As set by `ulimit -v`. Native code that finds no memory may raise anything."""
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return False
    try:
        peak_kib = int(Path("/proc/self/status").read_bytes().partition(b"VmPeak:")[2].split()[0])
    except MemoryError:
        return True
    return 1024 * peak_kib > limit - LEAST_SPARE_BYTES or "failed to map segment" in str(error)


def is_out_of_host_memory(error: BaseException) -> bool:
    if isinstance(error, Exception) and _has_met_its_address_limit(error):
        return True
    signs = "DefaultCPUAllocator: can't allocate", "std::bad_alloc", os.strerror(errno.ENOMEM), _WORKER_KILLED
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and any(sign in str(error) for sign in signs)
    )


def print_traceback(error: BaseException) -> None:
    """As Python would, without steptime's own frames."""
    own_folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(own_folder)]
        link = link.__cause__ or link.__context__
    print(*report.format(), sep="", end="", file=sys.stderr)


def is_failure(error: BaseException) -> bool:
    return isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code not in (None, 0))


def summary_of(error: BaseException) -> str:
    """For example "ValueError: no such split"."""
    return traceback.format_exception_only(error)[0].splitlines()[0][:200]
