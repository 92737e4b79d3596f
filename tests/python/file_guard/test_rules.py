"""Which of the changes that a script makes last."""

import glob
import gzip
import io
import os
import pickle
import shutil
import subprocess
import tarfile
import tempfile
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch
from guarded_files import WEIGHTS, assert_weights
from torch import save


def test_writes_to_an_existing_file_are_read_back(guard, unchanged):
    with guard(used=False):
        with open("notes.txt", "r+") as file:
            file.write("R")
            assert file.name == "notes.txt"
        with open("notes.txt", "a") as file:
            file.write("!")
        assert Path("notes.txt").read_text() == "Real!"
        os.truncate("old.pt", 2)
        assert Path("old.pt").read_text() == "re"
        with open("old.npy", "ab") as file:
            file.write(b"+")
        assert Path("old.npy").read_text() == "real+"
        with io.FileIO("latest/model.pt", "w") as file:
            file.write(b"raw")
        assert Path("run/model.pt").read_text() == "raw"
        with tarfile.open("old.npz", "w") as archive:
            archive.add("run")
        shutil.copy2("notes.txt", "run/inner/a.txt")
        assert Path("run/inner/a.txt").read_text() == "Real!"
        os.chmod("öld.pt", 0o600)
        Path("öld.pt").touch()
        os.link("öld.pt", "hard")
        Path("hard").write_text("through a hard link")


def test_a_log_cannot_be_truncated(guard, unchanged):
    with guard(), open("notes.txt", "a") as file:
        file.truncate(0)
        assert Path("notes.txt").read_text() == ""
        open("old.pt", "a").truncate(0)  # noqa: SIM115
        assert Path("old.pt").read_text() == ""


def test_logs_locks_and_devices_are_real(guard):
    Path("a.lock").touch()
    with guard() as active:
        with open("notes.txt", "a") as file:
            file.write(" log")
        os.makedirs("logs/empty")
        Path("logs/a.tmp").write_text("first")
        Path("logs/a.tmp").write_text("second")
        os.rename("logs/a.tmp", "logs/a.txt")
        with open("a.lock", "wb") as file:
            assert os.path.samestat(os.fstat(file.fileno()), os.stat("a.lock"))
        os.remove("a.lock")
        save(WEIGHTS, "/dev/null")
        reader, writer = os.pipe()
        Path(f"/dev/fd/{writer}").write_bytes(b"x")
        assert os.read(reader, 1) == b"x"
        os.close(reader)
        os.close(writer)
    assert Path("notes.txt").read_text() == "real log" and Path("logs/a.txt").read_text() == "second"
    assert os.path.isdir("logs/empty") and not os.path.exists("a.lock")
    assert active.withheld == []


@pytest.mark.parametrize("used", [False, True])
def test_binary_files_last_until_the_gpu_is_used(guard, used):
    with guard(used=used):
        with gzip.open("a.gz", "wb") as file:
            pickle.dump([1], file)
        np.ones(2).tofile("a.bin")
        assert pickle.loads(gzip.decompress(Path("a.gz").read_bytes())) == [1]
    assert os.path.lexists("a.gz") == os.path.lexists("a.bin") == (not used)


def test_removals_appear_to_succeed(guard, work, unchanged):
    with guard() as active:
        remove("old.pt")
        assert not os.path.exists("old.pt") and glob.glob("o*.pt") == list(Path().glob("o*.pt")) == []
        with pytest.raises(FileNotFoundError, match=r"'old\.pt'"):
            remove("old.pt")
        shutil.rmtree("run")
        assert not os.path.exists("run") and not os.path.exists("latest")
        os.makedirs("run/inner")
        save(WEIGHTS, "run/model.pt")
        assert sorted(map(str, Path("run").rglob("*"))) == ["run/inner", "run/model.pt"]
        shutil.rmtree("run")
    assert active.withheld[0] == str(work / "old.pt") and len(active.withheld) == 5


def test_a_log_in_a_remade_folder_is_real(guard):
    with guard():
        shutil.rmtree("run")
        os.mkdir("run")
        Path("run/log.txt").write_text("log")
    assert sorted(os.listdir("run")) == ["inner", "log.txt", "model.pt"]


def test_rotating_files(guard, scratch, unchanged):
    with guard(scratch=scratch):
        for expected in (b"real", b"PK\3\4"):
            os.replace("old.pt", "previous.pt")
            assert Path("previous.pt").read_bytes()[:4] == expected
            save(WEIGHTS, "old.pt")
        Path("notes.tmp").write_text("new")
        os.replace("notes.tmp", "notes.txt")
        assert Path("notes.txt").read_text() == "new"
        os.rename("old.npy", "moved.npy")
        Path("moved.npy").write_text("changed")


def test_rotating_folders(guard, scratch, unchanged):
    with guard(scratch=scratch):
        for _ in range(3):
            os.mkdir("staging")
            save(WEIGHTS, "staging/model.pt")
            Path("staging/config.json").write_text("{}")
            shutil.rmtree("backup", ignore_errors=True)
            shutil.move("run", "backup")
            assert "model.pt" in os.listdir("backup")
            os.rename("staging", "run")
            assert sorted(os.listdir("run")) == ["config.json", "model.pt"]
            assert_weights(torch.load("latest/model.pt"))


def test_new_folders_and_links_go_with_their_checkpoints(guard, work, unchanged):
    with guard() as active:
        os.makedirs("out/staging")
        save(WEIGHTS, "out/staging/model.pt")
        os.rename("out/staging", "out/step-1")
        os.symlink("step-1", "out/best")
        os.unlink("latest")
        os.symlink("out/step-1", "latest")
        assert_weights(torch.load("latest/model.pt"))
        os.symlink("out/best", "latest.tmp")
        os.replace("latest.tmp", "latest")
        assert os.readlink("latest") == "out/best"
    assert active.withheld == [str(work / "out/step-1/model.pt"), str(work / "latest")]


def test_a_cache_setting_does_not_exempt_the_project(guard, tmp_path, monkeypatch, unchanged):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    with guard():
        os.remove("notes.txt")


def test_a_child_programs_output_in_a_temporary_folder_is_removed(guard, unchanged):
    with guard() as active, tempfile.TemporaryDirectory(dir=".") as folder:
        subprocess.run(["cp", "notes.txt", folder], check=True)
    assert active.withheld == []


def test_child_programs_read_private_temporary_files_which_cannot_become_checkpoints(guard, unchanged):
    with guard():
        folder = tempfile.mkdtemp()
        Path(folder, "model").write_bytes(b"made up")
        Path(folder, "left").write_bytes(b"made up")
        assert subprocess.check_output(["cat", f"{folder}/model"]) == b"made up"
        shutil.move(f"{folder}/model", "model.pkl")
        assert Path("model.pkl").read_bytes() == b"made up"
    os.rmdir(folder)


def test_a_new_checkpoints_folder_goes_whole(guard, unchanged):
    with guard():
        os.makedirs("out/checkpoint-500")
        Path("out/checkpoint-500/config.json").write_text("{}")
        save(WEIGHTS, "out/checkpoint-500/model.pt")
