"""A working folder with an earlier run in it, and a guard over it."""

import os
import tempfile
from pathlib import Path

import pytest
from guarded_files import snapshot
from steptime._file_guard import FileGuard


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The current folder, which holds an earlier run's files."""
    folder = tmp_path / "work"
    (folder / "run/inner").mkdir(parents=True)
    monkeypatch.chdir(folder)
    for name in ("old.pt", "old.npy", "old.npz", "öld.pt", "notes.txt", "run/model.pt", "run/inner/a.txt"):
        Path(name).write_text("real")
    os.symlink("run", "latest")
    return folder


@pytest.fixture(params=["same file system", "another file system"])
def scratch(request, tmp_path):
    with tempfile.TemporaryDirectory(dir=tmp_path if request.param.startswith("same") else "/dev/shm") as name:
        yield Path(name)
        assert not os.listdir(name)


@pytest.fixture
def guard(work, tmp_path):
    return lambda used=True, size=0, scratch=tmp_path: FileGuard(lambda: size, lambda: used, scratch)


@pytest.fixture
def unchanged(work):
    before = snapshot()
    yield
    assert snapshot() == before
