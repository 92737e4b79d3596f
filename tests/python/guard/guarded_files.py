"""What the guard's tests share."""

import ctypes
import os
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

from steptime._native.core import NATIVE

NO_STEP = "ended without starting a Python that ran a step on the GPU\n"
LANDLOCK_CREATE_RULESET = 444
HAS_LANDLOCK = ctypes.CDLL(None).syscall(LANDLOCK_CREATE_RULESET, 0, 0, 1) >= 2


def snapshot(folder="."):
    def describe(path):
        info = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return content, info.st_mode, info.st_mtime_ns, info.st_ino, info.st_nlink

    return {str(path): describe(path) for path in [Path(folder), *Path(folder).rglob("*")]}


def take_landlock_away():
    """For preexec_fn. A seccomp filter answers as a kernel without it does."""
    load_number, jump_if_equal, answer, enosys, allow = 0x20, 0x15, 0x06, 0x50026, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, LANDLOCK_CREATE_RULESET), (answer, 0, 0, enosys)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in [*steps, (answer, 0, 0, allow)]))
    library = ctypes.CDLL(None)
    assert library.prctl(38, 1, 0, 0, 0) == 0  # no new privileges
    assert library.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(program))) == 0


def run_guarded(*words, options=(), env=None, **settings):
    """Runs any program under the command. This is quick, since it imports no torch unless the program does."""
    line = [NATIVE / "bin" / "steptime", "estimate", words[0], "--gpu", "h100", *options, "--", *words[1:]]
    environment = {**os.environ, "STEPTIME_PYTHON": sys.executable, **(env or {})}
    line = list(map(str, line))
    return subprocess.run(line, capture_output=True, text=True, env=environment, timeout=600, **settings)


def output_of(*words, **settings):
    """What a program that succeeds prints under the guard."""
    done = run_guarded(*words, **settings)
    assert done.stderr.endswith(NO_STEP), done.stderr
    return done.stderr[: done.stderr.rindex("steptime: ")]


def python(code, **settings):
    return output_of(sys.executable, "-c", textwrap.dedent(code), **settings)


def shell(code, **settings):
    return output_of("/bin/sh", "-ec", code, **settings)
