"""Child processes, each of which ends with all that it started."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import ROOT

GRACE_SECONDS = 3


@contextlib.contextmanager
def started(line: Sequence[object], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """The child's output is added to the end of the log."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with open(log, "ab") as output:
        child = subprocess.Popen(list(map(str, line)), cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
    try:
        yield child
    finally:
        for ending in signal.SIGTERM, signal.SIGKILL:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, ending)
                child.wait(GRACE_SECONDS)
