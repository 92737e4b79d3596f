"""Runs a script in this process until it is told to stop, and leaves the outcome as one file in a scratch folder:
trace.json, input-error, script-error or compile-error."""

import abc
import atexit
import contextlib
import errno
import faulthandler
import os
import resource
import sys
import threading
import time
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from . import _core, _process
from ._core import InputError

if TYPE_CHECKING:
    from ._file_guard import FileGuard

GRACE_SECONDS = 10
LEAST_SPARE_BYTES = 16 << 20
_WORKER_KILLED = "is killed by signal: Killed"  # a DataLoader's; nothing but the kernel does that


class StopScript(BaseException):
    """Unwinds the script once its step is steady, so that its files are closed as usual."""


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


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


def _print_traceback(error: BaseException) -> None:
    """As Python would, without steptime's own frames."""
    own_folder = os.path.dirname(os.path.abspath(__file__)) + os.sep
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(own_folder)]
        link = link.__cause__ or link.__context__
    print(*report.format(), sep="", end="", file=sys.stderr)


@contextlib.contextmanager
def ending_at_refusals(scratch: Path) -> Iterator[None]:
    """For what goes wrong outside the script. torch may be half patched, so the interpreter is not torn down."""
    _core.explain_aborts(os.fsencode(scratch))
    try:
        yield
    except Exception as error:
        if not (lacks_memory := is_out_of_host_memory(error)) and not isinstance(error, InputError | ImportError):
            raise
        message = "this machine ran out of memory before the script began" if lacks_memory else str(error)
        _core.write_file(os.fsencode(scratch / "input-error"), message)
        os._exit(0)


class ScriptRun(abc.ABC):
    """Runs a script until it is told to stop, and ends the process with the outcome in `scratch`."""

    def __init__(self, scratch: Path, timeout: float, argv: list[str], files: "FileGuard") -> None:
        self._scratch, self._timeout, self._argv, self._files = scratch, timeout, argv, files
        _process.claim()
        self._stopping = False
        self._finishing = False
        self._ending = threading.Lock()

    @abc.abstractmethod
    def _open(self) -> None:
        """Prepares torch for the script, and puts up the guard over files."""

    @abc.abstractmethod
    def _trace_json(self) -> str: ...

    def run(self) -> NoReturn:
        faulthandler.enable(all_threads=False)
        self._open()
        if self._timeout > 0:
            threading.Thread(target=self._end_a_hang, daemon=True).start()
        try:
            self._execute()
        except BaseException as error:
            if not _process.is_traced():
                raise
            if not self._stopping:
                self._on_error(error)
        self._succeed()

    def _names_a_model(self) -> bool:
        return self._argv[0].startswith(("hf:", "timm:", "torchvision:"))

    def _execute(self) -> None:
        from . import _tracer
        from ._programs import load_program

        if self._names_a_model():
            from ._named_models import run_named_model

            return run_named_model(self._argv)
        codes, main = load_program(self._argv)
        # A script may validate before it trains, or mark only every few updates.
        names = {name for code in codes for name in _names_in(code)}
        if "mark_step" in names and not any(name.startswith("torch_xla") for name in names):  # which has its own
            _tracer.expect(_tracer.StepRule.MARKER)
        elif names & {"optim", "Trainer"}:
            _tracer.expect(_tracer.StepRule.OPTIMIZER)
        elif "backward" in names:
            _tracer.expect(_tracer.StepRule.BACKWARD)
        if names & {"CUDAGraph", "make_graphed_callables"}:
            _tracer.expect_capture()
        _tracer.assume("files", "The script really ran, but torch.save and the like wrote nothing lasting.")
        for code in codes:
            exec(code, main.__dict__)

    def _stop(self) -> None:
        if self._finishing:  # an exit handler of the script's is running a model
            return
        if self._stopping or threading.current_thread() is not threading.main_thread():
            self._succeed()  # the script caught the exception and went on, or cannot be unwound from here
        self._stopping = True
        raise StopScript

    def _on_error(self, error: BaseException) -> None:
        script = self._argv[0]
        if isinstance(error, InputError):
            self._end("input-error", str(error))
        if is_out_of_host_memory(error):
            self._end_out_of_memory(error)
        if isinstance(error, KeyboardInterrupt):
            self._end("script-error", "interrupted")
        if not isinstance(error, SystemExit):
            _print_traceback(error)
            self._end("script-error", f"{script} raised {type(error).__name__} before its step was steady")
        if error.code not in (None, 0):
            outcome = f"status {error.code}" if isinstance(error.code, int) else f"the message: {error.code}"
            self._end("script-error", f"{script} exited with {outcome}")

    def _end_out_of_memory(self, error: BaseException) -> NoReturn:
        with contextlib.suppress(MemoryError):
            _print_traceback(error)
        self._end("input-error", f"this machine ran out of memory running {self._argv[0]}; the GPU is not the cause")

    def _heartbeats(self) -> int:
        """A count that grows whenever the run gets further."""
        from . import _tracer

        return int(_tracer.heartbeats())

    def _end_a_hang(self) -> None:
        """The one clock of a run."""
        pause = min(self._timeout / 8, 60)
        heartbeats, last_progress = self._heartbeats(), time.monotonic()
        while time.monotonic() - last_progress < self._timeout:
            # Native code that holds Python's lock keeps this thread from waking; that timer needs no lock.
            faulthandler.dump_traceback_later(pause + self._timeout + GRACE_SECONDS, exit=True)
            time.sleep(pause)
            if (latest := self._heartbeats()) != heartbeats:
                heartbeats, last_progress = latest, time.monotonic()
        self._on_timeout()

    def _on_timeout(self) -> None:
        if self._stopping:
            self._succeed()
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = [entry for entry in traceback.extract_stack(frame) if entry.filename not in (__file__, "<string>")]
        print(
            "The script was at (most recent call last):\n",
            *traceback.format_list(stack),
            sep="",
            end="",
            file=sys.stderr,
        )
        self._end(
            "script-error",
            f"{self._argv[0]} reached no step in {self._timeout:g} s, and was stopped; --timeout changes the limit",
        )

    def _succeed(self) -> NoReturn:
        self._stopping = self._finishing = True
        if threading.current_thread() is threading.main_thread():
            atexit._run_exitfuncs()  # under the guard, and before the report lists what it withheld
        try:
            self._end("trace.json", self._trace_json())
        except InputError as error:
            self._end("input-error", f"{self._argv[0]}: {error}")
        except Exception as error:
            if is_out_of_host_memory(error):
                self._end_out_of_memory(error)
            raise

    def _write(self, name: str, text: str) -> None:
        _core.write_file(os.fsencode(self._scratch / name), text)

    def _end(self, outcome: str, text: str) -> NoReturn:
        """Ends the process with the guard still up: the script's other threads may be saving.

        Its keeper ends what it started, and the scratch folder's owner removes its files.
        """
        self._ending.acquire()
        try:
            self._write(outcome, text)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(0)
