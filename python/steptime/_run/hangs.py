"""The one clock of a run, which --timeout sets."""

import faulthandler
import math
import signal
import time
from collections.abc import Callable

from .._native.request import Request

GRACE_SECONDS = 10


def _die_after(seconds: float, in_fork: bool) -> None:
    """Native code that holds Python's lock keeps any thread from waking; these timers need no lock. 0 cancels."""
    if in_fork:  # faulthandler would wait for its thread, which a fork lacks
        signal.alarm(math.ceil(seconds))
    elif seconds > 0:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def wait_for_a_hang(timeout: float, progress: Callable[[], int], in_fork: bool = False) -> None:
    """Returns once the count of progress has stood still for that many seconds."""
    pause = min(timeout / 8, 60)
    count, last_progress = progress(), time.monotonic()
    while time.monotonic() - last_progress < timeout:
        _die_after(pause + timeout + GRACE_SECONDS, in_fork)
        time.sleep(pause)
        if (latest := progress()) != count:
            count, last_progress = latest, time.monotonic()
    _die_after(0, in_fork)


def timeout_message(request: Request) -> str:
    return f"{request.argv[0]} reached no step in {request.timeout:g} s, and was stopped; --timeout changes the limit"
