"""Measuring under torchrun. Rank 0 is timed; the others run the script beside it until it has seen enough."""

import contextlib
import dataclasses
import threading
import time
from typing import Any, NoReturn

import torch

from .._native.core import Ending
from .._native.process import RunProcess
from .._native.request import Request
from .._patching.patches import Patches
from .._run.script_run import ScriptRun
from .cuda_on_cpu import put_cuda_on_cpu

DONE, LEAVING = "steptime/done", "steptime/leaving"  # keys in the process group's store
POLL_SECONDS = 0.2
PATIENCE_SECONDS = 10


def world_size() -> int:
    return torch.distributed.get_world_size() if _in_group() else 1


def _in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def dismiss_followers() -> None:
    """For rank 0, just before it ends. It may be the one that serves the store."""
    if world_size() == 1:
        return
    deadline = time.monotonic() + PATIENCE_SECONDS
    with contextlib.suppress(RuntimeError):  # the store has gone, and the others with it
        _store().set(DONE, "1")
        while _store().add(LEAVING, 0) < world_size() - 1 and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)


class FollowingRun(ScriptRun):
    """A rank other than 0. It is usually inside a collective when it is told to leave, so a thread listens."""

    def __init__(self, request: Request, process: RunProcess) -> None:
        super().__init__(dataclasses.replace(request, timeout=0), process)
        self._patches = Patches()
        self._asking = threading.Lock()

    def _prepare_torch(self) -> None:
        if self._request.gpu["id"] == "cpu":
            put_cuda_on_cpu(self._patches, self._request.gpu)
        threading.Thread(target=self._listen, daemon=True).start()

    def _execute(self) -> None:
        if not self._request.names_a_model:
            return super()._execute()
        from .._named_models import build_step, parse_options

        step = build_step(self._request.argv[0], parse_options(self._request.argv))
        while True:
            step()

    def _listen(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            self._leave_if_dismissed()

    def _leave_if_dismissed(self) -> None:
        with self._asking, contextlib.suppress(RuntimeError, ValueError):  # the script may be closing its group
            if _in_group() and _store().check([DONE]):
                _store().add(LEAVING, 1)
                self._succeed()

    def _on_error(self, error: BaseException) -> None:
        self._leave_if_dismissed()  # a rank that has left breaks the others' collectives
        super()._on_error(error)

    def _succeed(self) -> NoReturn:
        self._end(Ending.NO_STEP, "")
