"""Chooses the kind of run that a request asks for. Each kind imports torch, so only the chosen one is loaded."""

from .._native.process import RunProcess
from .._native.request import Request
from .script_run import ScriptRun


def new_run(request: Request, process: RunProcess) -> ScriptRun:
    if request.job is None:
        from .virtual_run import VirtualRun

        return VirtualRun(request, process)
    from .._real.ranks import FollowingRun
    from .._real.session import RealRun

    return FollowingRun(request, process) if request.job.follows else RealRun(request, request.job, process)
