"""The steptime command: hands over to the C++ program, telling it which Python to trace scripts with."""

import os
import signal
import sys

from ._native.core import NATIVE


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    program = NATIVE / "bin" / "steptime"
    os.execve(program, ["steptime", *sys.argv[1:]], {**os.environ, "STEPTIME_PYTHON": sys.executable})


if __name__ == "__main__":
    main()
