"""The guard in threads and forks, and when it is sealed, killed or ended."""

import builtins
import io
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from os import remove
from pathlib import Path

import pytest
import torch
from guarded_files import WEIGHTS, assert_weights
from safetensors.torch import save_file
from torch import save

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_workers_and_threads(guard, work, unchanged):
    def write(index):
        save(WEIGHTS, f"{index}.pt")
        Path("notes.txt").write_text("new")
        return 0

    with guard() as active:
        save(WEIGHTS, "parent.pt")
        loader = torch.utils.data.DataLoader(
            ["worker"], batch_size=None, collate_fn=write, num_workers=1, multiprocessing_context="fork"
        )
        list(loader)
        assert Path("notes.txt").read_text() == "new"
        if (child := os.fork()) == 0:
            active.__exit__(None, None, None)
            os._exit(0)
        os.waitpid(child, 0)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(16)))
        for name in ("parent", "worker", *range(16)):
            assert_weights(torch.load(f"{name}.pt"))
    assert str(work / "worker.pt") in active.withheld


KILLED = """
import os, pathlib, shutil, signal, sys, torch
from steptime._file_guard import FileGuard

with FileGuard(lambda: 0, lambda: True, pathlib.Path(sys.argv[1])):
    torch.save(torch.ones(2), "old.pt")
    torch.save(torch.ones(2), "new.tmp")
    os.replace("new.tmp", "new.pt")
    os.rename("run", "backup")
    shutil.rmtree("backup/inner")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_leaves_nothing_in_the_project(tmp_path, unchanged):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -signal.SIGKILL


def test_after_the_seal_nothing_lasts(guard):
    with guard() as active, open("open.log", "w") as log:
        log.write("before")
        Path("own.txt").write_text("before")
        Path("gone.txt").write_text("before")
        active.seal()
        log.write(" after")
        for name in "own.txt", "gone.txt", "notes.txt":
            with open(name, "a") as file:
                file.write(" after")
        os.remove("gone.txt")
        os.mkdir("results")
        Path("results/a.txt").write_text("made up")
        assert Path("own.txt").read_text() == "before after"
    assert [Path(name).read_text() for name in ("open.log", "own.txt", "notes.txt")] == ["before", "before", "real"]
    assert not os.path.exists("results") and not os.path.exists("gone.txt")


def test_everything_is_restored(guard):
    def functions():
        return (
            builtins.open,
            io.FileIO,
            os.stat,
            remove,
            save_file,
            vars(torch._C.PyTorchFileWriter)["__init__"],
        )

    before = functions()
    with pytest.raises(KeyError), guard():
        kept = open
        assert pickle.loads(pickle.dumps((open, os.stat))) == (open, os.stat)
        raise KeyError
    assert functions() == before
    with kept("old.pt", "w") as file:
        file.write("after")
    assert Path("old.pt").read_text() == "after"
