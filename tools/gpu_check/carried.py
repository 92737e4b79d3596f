"""What is built beforehand and carried to the GPU machine, where building would use up the rental."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from . import ROOT

NATIVE = ROOT / "python" / "steptime" / "native"
CARRIED = ROOT / "build" / "carried"
CACHE = CARRIED / "cache"  # the libraries that are compiled against torch
HEADERS = {"json": ["nlohmann"], "fmt": ["fmt"], "cli11": ["CLI"], "zlib": ["zlib.h", "zconf.h"]}


def prepare() -> None:
    """Builds steptime for this Python's torch, and gathers the headers that building it again would download."""
    subprocess.run([ROOT / "tools" / "setup"], check=True)
    shutil.rmtree(CARRIED, ignore_errors=True)
    (CARRIED / "headers").mkdir(parents=True)
    settings = (ROOT / "build" / "CMakeCache.txt").read_text()
    for library, names in HEADERS.items():
        (folder,) = re.findall(rf"^{library}_INCLUDE_DIR:PATH=(.+)$", settings, re.MULTILINE)
        found = [path for name in names if os.path.exists(path := f"{folder}/{name}")]
        subprocess.run(["cp", "-RL", *found, CARRIED / "headers"], check=True)
    for library in subprocess.check_output([sys.executable, "-m", "steptime._native.build"], text=True).splitlines():
        folder = CACHE / Path(library).parent.name  # as in the cache that it comes from
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, folder)
    print(f"Carry the repository's files, {NATIVE.relative_to(ROOT)} and {CARRIED.relative_to(ROOT)}.")


def core_runs() -> bool:
    with contextlib.suppress(OSError):
        return subprocess.run([NATIVE / "bin" / "steptime", "--version"], capture_output=True).returncode == 0
    return False


def build_core() -> None:
    """With no network. Raises CalledProcessError."""
    folder = str(ROOT / "build" / "gpu-check")
    jobs = str(len(os.sched_getaffinity(0)))
    for arguments in (
        ["-S", str(ROOT), "-B", folder, "-DSTEPTIME_OFFLINE=ON", f"-DCMAKE_INCLUDE_PATH={CARRIED / 'headers'}"],
        ["--build", folder, "--parallel", jobs, "--target", "steptime", "steptime_guard"],
        ["--install", folder, "--prefix", str(NATIVE)],
    ):
        subprocess.run(["cmake", *arguments], check=True, stdout=sys.stderr)
