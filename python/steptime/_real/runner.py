"""The child process that runs a script for real.

Arguments: SCRATCH JOB_JSON TIMEOUT SCRIPT [ARGS...]. The outcome is as for _runner.py, with measured.json and
profile.json beside the trace.
"""

import json
import sys
from pathlib import Path

from .._script_run import ending_at_refusals


def main() -> None:
    scratch, job, timeout, *argv = sys.argv[1:]
    with ending_at_refusals(Path(scratch)):
        from .ranks import FollowingRun
        from .session import RealRun

        settings = json.loads(job)
        if settings["follows"]:
            FollowingRun(Path(scratch), settings["gpu"], argv).run()
        RealRun(Path(scratch), settings, float(timeout), argv).run()
