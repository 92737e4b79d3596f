"""Writers that never call Python's open."""

import contextlib
import ctypes
import os
import sqlite3
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from guarded_files import snapshot
from steptime._file_guard import FileGuard

EARLY = {"open": open}  # out of the reach of any patch
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def write_profile(path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(2)
    profile.export_chrome_trace(path)


def write_with_c(path):
    library = ctypes.CDLL("libz.so.1")
    library.gzopen.restype = ctypes.c_void_p
    library.gzclose(ctypes.c_void_p(library.gzopen(path.encode(), b"wb")))


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.savetxt(path, np.ones(3)),
        lambda path: np.ones(3).tofile(path),
        lambda path: np.memmap(path, mode="r+").fill(1),
        lambda path: torch.from_file(path, shared=True, size=64).fill_(1),
        lambda path: torchvision.io.write_png(torch.zeros(3, 4, 4, dtype=torch.uint8), path),
        lambda path: EARLY["open"](path, "a").write("more"),
        write_profile,
        write_with_c,
    ],
)
def test_writers_that_go_past_pythons_open(guard, work, unchanged, write):
    with guard() as active:
        write("notes.txt")
        assert Path("notes.txt").read_bytes() != b"real"
    assert str(work / "notes.txt") in active.withheld


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_an_existing_database(guard, journal):
    with contextlib.closing(sqlite3.connect("runs.db")) as database:
        database.executescript(f"pragma journal_mode={journal}; create table runs(loss)")
    before = snapshot()
    with guard():
        database = sqlite3.connect("runs.db", isolation_level=None)
        database.execute("insert into runs values (1)")
        assert database.execute("select * from runs").fetchall() == [(1,)]
        assert subprocess.check_output("ls").count(b"runs.db") == 1
        database.close()
    assert snapshot() == before


def test_a_library_that_is_loaded_later(tmp_path, work, unchanged):
    (tmp_path / "late.c").write_text('#include <stdio.h>\nvoid save(void) { fclose(fopen("old.pt", "w")); }')
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-z,now", "-o", "late.so", "late.c"], cwd=tmp_path, check=True)
    with FileGuard(lambda: 0, lambda: True):
        ctypes.CDLL(str(tmp_path / "late.so")).save()
        assert os.path.getsize("old.pt") == 0
