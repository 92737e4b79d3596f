"""The child process of `steptime estimate` and `steptime trace`: runs a script on the virtual GPU.

Arguments: SCRATCH GPU_JSON TIMEOUT SETTINGS_JSON SCRIPT [ARGS...]. The outcome is as _script_run.py says. A file
named `answered` shows that the step was steady, should the process die while it is watched further.
"""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import _process
from ._core import InputError
from ._patches import Patches
from ._results import Trace
from ._script_run import ScriptRun, ending_at_refusals


def _flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):  # the script may have closed or replaced it
            stream.flush()


@contextlib.contextmanager
def _output_dropped() -> Iterator[None]:
    _flush_output()
    with contextlib.ExitStack() as undo, open(os.devnull, "w") as nowhere:
        for descriptor in 1, 2:
            undo.callback(os.close, kept := os.dup(descriptor))
            undo.callback(os.dup2, kept, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        undo.callback(_flush_output)
        yield


class VirtualRun(ScriptRun):
    """Does as the watch says: tracer/recording/watch.h decides how long the script runs."""

    def __init__(self, scratch: Path, gpu: str, timeout: float, settings: dict[str, Any], argv: list[str]) -> None:
        from ._distributed import World
        from ._ranks import Ranks
        from ._session import Session

        world = World(settings["gpus"], settings["gpus_per_node"])
        session = self._session = Session(json.loads(gpu), settings["assumed"], scratch, world, settings["compile"])
        self._ranks = session.ranks = Ranks(scratch / "ranks")
        self._ranks.on_start.append(lambda _, folder: setattr(self, "_scratch", folder))
        self._settings = settings
        self._has_answer = False
        self._silence = contextlib.ExitStack()
        session.hooks.obey = self._obey
        super().__init__(scratch, timeout, argv, session.files)

    def _open(self) -> None:
        from . import _tracer

        self._session.__enter__()
        _tracer.explain_raw_reads()
        settings = _tracer.WatchSettings(
            further=self._settings["further"] and not self._names_a_model(),
            least_steps=self._settings["watch"],
            follows_loaders=True,
            has_look_ahead=self._settings["look_ahead"] is not None,
            look_ahead_seconds=self._settings["look_ahead"],
        )
        _tracer.watch(settings)
        Patches().wrap(time, "sleep", self._sleep)

    def _obey(self, directive: int) -> None:
        from . import _tracer

        if directive == _tracer.Directive.STOP or self._stopping:
            return self._stop()
        if self._has_answer or _tracer.watch_state() == _tracer.WatchState.FINDING_STEPS or _tracer.has_traced_peers():
            return
        self._has_answer = True
        self._write("answered", "")
        if self._settings["watch"] == 0:  # hundreds of lines of made-up losses would bury the report
            self._silence.enter_context(_output_dropped())

    def _sleep(self, sleep: Callable[[float], None], seconds: float) -> None:
        """A sleep counts against the watch's budgets, so that a long one after the answer is not waited for."""
        from . import _tracer

        is_the_scripts = _process.is_traced() and threading.current_thread() is threading.main_thread()
        if self._has_answer and is_the_scripts and _tracer.before_sleep(seconds) == _tracer.Directive.STOP:
            self._session.hooks.stop()
        sleep(seconds)

    def _stop(self) -> None:
        self._silence.close()
        self._ranks.leave(script_ended=False)
        super()._stop()

    def _on_timeout(self) -> None:
        self._silence.close()
        if self._has_answer and not self._stopping:
            message = f"Once its step was steady, the script made no step for {self._timeout:g} s, and was stopped."
            self._note_the_end(message)
            self._stop()
        super()._on_timeout()

    def _note_the_end(self, message: str) -> None:
        from . import _tracer

        _tracer.stop_watching()
        _tracer.assume("script", message, warning=True)

    def _on_error(self, error: BaseException) -> None:
        has_failed = isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code not in (None, 0))
        if self._has_answer and has_failed:
            what = traceback.format_exception_only(error)[0].splitlines()[0][:200]
            message = f"Once its step was steady, the script ended with {what}. Made-up values may be the cause."
            return self._note_the_end(message)
        if failure := self._session.compiler.failure_in(error):
            self._end("compile-error", failure)
        super()._on_error(error)

    def _execute(self) -> None:
        with self._silence:
            super()._execute()

    def _trace_json(self) -> str:
        from ._programs import command_line

        self._ranks.leave(script_ended=True)
        if not self._ranks.wait_for_others(self._timeout):
            self._end("script-error", f"another rank reached no step in {self._timeout:g} s; --timeout changes that")
        try:
            return Trace(self._session.finish(command_line(self._argv))).to_json()
        except InputError:
            if self._ranks.rank > 0:
                self._end("no-step", "")
            raise


def main() -> None:
    scratch, gpu, timeout, settings, *argv = sys.argv[1:]
    with ending_at_refusals(Path(scratch)):
        VirtualRun(Path(scratch), gpu, float(timeout), json.loads(settings), argv).run()
