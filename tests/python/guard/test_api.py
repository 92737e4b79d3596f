"""The guard under the Python API, in a process that did not preload it."""

import contextlib
import ctypes
import os
import sqlite3
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from guarded_files import snapshot
from steptime import VirtualGpu
from support import messages, result_of, training_step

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
def test_writers_that_go_past_pythons_open(unchanged, write):
    with VirtualGpu():
        write("notes.txt")
        assert Path("notes.txt").read_bytes() != b"real"


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_an_existing_database(work, journal):
    with contextlib.closing(sqlite3.connect("runs.db")) as database:
        database.executescript(f"pragma journal_mode={journal}; create table runs(loss)")
    before = snapshot()
    with VirtualGpu():
        database = sqlite3.connect("runs.db", isolation_level=None)
        database.execute("insert into runs values (1)")
        assert database.execute("select * from runs").fetchall() == [(1,)]
        database.close()
    assert snapshot() == before


def test_a_library_that_is_loaded_later(tmp_path, work, unchanged):
    (tmp_path / "late.c").write_text('#include <stdio.h>\nvoid save(void) { fclose(fopen("old.pt", "w")); }')
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-z,now", "-o", "late.so", "late.c"], cwd=tmp_path, check=True)
    with VirtualGpu():
        ctypes.CDLL(str(tmp_path / "late.so")).save()
        assert os.path.getsize("old.pt") == 0


def test_children_and_forks_share_the_overlay(unchanged):
    with VirtualGpu() as gpu:
        os.system("rm -r run; echo child > notes.txt")
        if (child := os.fork()) == 0:
            gpu.__exit__(None, None, None)
            os.remove("old.pt")
            os._exit(0)
        os.waitpid(child, 0)
        assert Path("notes.txt").read_text() == "child\n"
        assert not os.path.exists("run") and not os.path.exists("old.pt")


def test_what_is_kept_and_steptimes_own_files_last(work, server):
    with VirtualGpu(keep="run") as gpu:
        Path("run/new").touch()
        Path("new").touch()
        urllib.request.urlopen(server.url + "/data", b"loss")
        trace = gpu.trace(training_step(torch.nn.Linear(2, 2).cuda(), torch.ones(2, device="cuda")))
        trace.save("trace.json")
    assert [os.path.exists(name) for name in ("run/new", "new", "trace.json")] == [True, False, True]
    assert server.seen == []
    assert str(work / "new") in messages(result_of(trace), "files")
    assert "POST to 127.0.0.1" in messages(result_of(trace), "network")


def test_leaving_lifts_the_guard(work, server):
    environment = dict(os.environ)
    with pytest.raises(KeyError), VirtualGpu():
        os.mkdir("new")
        os.chdir("new")
        raise KeyError
    assert os.getcwd() == str(work) and os.environ == environment
    os.remove("old.pt")
    urllib.request.urlopen(server.url + "/data", b"loss")
    assert subprocess.run(["test", "-e", "old.pt"]).returncode == 1
    assert server.seen == ["POST /data"]
