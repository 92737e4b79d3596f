"""The file guard, with real files and CPU tensors."""

import builtins
import contextlib
import ctypes
import glob
import gzip
import io
import os
import pickle
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file
from steptime._file_guard import FileGuard
from torch import save

WEIGHTS = {"w": torch.arange(6.0)}
EARLY = {"open": open}  # out of the reach of any patch
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def snapshot(folder="."):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        info = path.stat()
        return None if path.is_dir() else (path.read_bytes(), info.st_mode, info.st_mtime_ns, info.st_ino)

    return {str(path): describe(path) for path in Path(folder).rglob("*")}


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


def assert_weights(loaded):
    assert torch.equal(loaded["w"], WEIGHTS["w"])


def save_to_stream(path):
    with open(path, "wb") as file:
        save(WEIGHTS, file)


def save_to_descriptor(path):
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
        save(WEIGHTS, file)


def save_by_mkstemp(path):
    descriptor, name = tempfile.mkstemp(dir=".")
    save(WEIGHTS, name)
    assert os.fstat(descriptor).st_size > 0
    os.close(descriptor)
    os.replace(name, path)


def save_by_named_temporary_file(path):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        save(WEIGHTS, file)
    shutil.move(file.name, path)


def save_legacy(path):
    save(WEIGHTS, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("name", ["old.pt", "new.pt"])
@pytest.mark.parametrize(
    "write",
    [
        lambda path: save(WEIGHTS, path),
        save_to_stream,
        save_to_descriptor,
        save_by_mkstemp,
        save_by_named_temporary_file,
        save_legacy,
    ],
)
def test_torch_save_is_temporary(guard, work, unchanged, write, name):
    with guard(used=False) as active:
        write(name)
        assert_weights(torch.load(name, weights_only=False))
        assert os.path.getsize(name) > 100 and not os.path.islink(name) and name in os.listdir()
    assert active.withheld == [str(work / name)]


@pytest.mark.parametrize("stem", ["old", "öld", "new"])
def test_other_savers_are_temporary(guard, unchanged, stem):
    path = f"{stem}.pt"
    with guard(used=False):
        save(WEIGHTS, Path(path))
        assert_weights(torch.load(path, mmap=True))
        save_file(WEIGHTS, path)
        assert_weights(load_file(path))
        np.save(stem, np.ones(3))
        np.savez(stem, a=np.ones(4))
        assert np.load(f"{stem}.npy").size == 3 and np.load(f"{stem}.npz")["a"].size == 4
        with open("stream.npy", "wb") as file:
            np.save(file, np.ones(3))


@pytest.mark.parametrize("name", ["old.pt", "new.pt"])
def test_torchscript(guard, unchanged, name):
    # Recent versions of torch no longer export these from torch.jit.
    from torch.jit import _serialization, _trace

    module = _trace.trace(torch.nn.Linear(2, 3), torch.ones(2))
    with guard(used=False):
        _serialization.save(module, name)
        assert _serialization.load(name).weight.shape == (3, 2)
        with open("stream.pt", "wb") as file:
            _serialization.save(module, file)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_export_and_distributed_checkpoint(guard, work):
    from torch.distributed import checkpoint

    checkpoint.save({"w": torch.zeros(6)}, checkpoint_id="sharded")
    program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
    before = snapshot()
    with guard(used=False):
        torch.export.save(program, "new.pt2")
        torch.export.load("new.pt2")
        for folder in ("sharded", "new/sharded"):
            checkpoint.save(WEIGHTS, storage_writer=checkpoint.FileSystemWriter(folder, thread_count=2))
            loaded = {"w": torch.zeros(6)}
            checkpoint.load(loaded, checkpoint_id=folder)
            assert_weights(loaded)
    assert snapshot() == before


@pytest.mark.parametrize("name", ["old.pt", "new.onnx"])
def test_onnx(guard, unchanged, name):
    onnx = pytest.importorskip("onnx")
    with guard(used=False):
        torch.onnx.export(torch.nn.Linear(2, 3), (torch.ones(2),), name, dynamo=False)
        assert onnx.load(name).graph.node


@pytest.mark.parametrize("name", ["old.pt", "new.h5"])
def test_h5py(guard, unchanged, name):
    h5py = pytest.importorskip("h5py")
    with guard(used=False):
        for mode in "wa":
            with h5py.File(name, mode) as file:
                file[mode] = np.ones(3)
        with h5py.File(name) as file:
            assert sorted(file) == ["a", "w"]


@pytest.mark.parametrize("size", [0, 1 << 30])
def test_save_pretrained_over_a_checkpoint(guard, work, size):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")

    def write(width, **options):
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=width, vocab_size=16, n_positions=8)
        transformers.GPT2LMHeadModel(config).save_pretrained("model", **options)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": width}, "a"))
        tokenizer.save("model/tokenizer.json")

    write(4, max_shard_size=600)
    before = snapshot()
    with guard(size=size) as active:
        write(8)
        assert transformers.GPT2LMHeadModel.from_pretrained("model").config.n_embd == 8
        assert tokenizers.Tokenizer.from_file("model/tokenizer.json").token_to_id("a") == 8
    assert snapshot() == before
    assert str(work / "model/model.safetensors") in active.withheld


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


@pytest.mark.parametrize(
    "call",
    [
        lambda: Path("missing/a").write_bytes(b""),
        lambda: Path("old.pt").open("x"),  # noqa: SIM115
        lambda: Path("missing").open("r+"),  # noqa: SIM115
        lambda: Path("run").write_text(""),
        lambda: Path("old.pt/a").write_text(""),
        lambda: os.mkdir("run"),
        lambda: os.rmdir("run"),
        lambda: os.remove("run"),
        lambda: os.listdir("missing"),
        lambda: os.rename("missing", "old.pt"),
        lambda: os.rename("old.pt", "run"),
        lambda: os.rename("run", "run/inner/a"),
        lambda: os.symlink("run", "latest"),
        lambda: save(WEIGHTS, "missing/a.pt"),
    ],
)
def test_errors_are_the_real_ones(guard, unchanged, call):
    with pytest.raises((OSError, RuntimeError)) as real:
        call()
    with guard(), pytest.raises(real.type) as guarded:
        os.remove("notes.txt")
        call()
    assert str(guarded.value) == str(real.value)


def test_caches_keep_downloads_but_not_saves(guard, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    cache.mkdir()
    for name in ("index", "blob", "mine.pt"):
        (cache / name).write_text("real")
    with guard():
        monkeypatch.setenv("HF_HOME", str(cache))
        (cache / "index").write_text("new")
        (cache / "part").write_bytes(b"download")
        os.rename(cache / "part", cache / "model.safetensors")
        save(WEIGHTS, cache / "new")
        shutil.copy(cache / "new", cache / "copy")
        os.replace(cache / "new", cache / "blob")
        save_to_stream(cache / "mine.pt")
    contents = {path.name: path.read_text() for path in cache.iterdir()}
    assert contents == {"index": "new", "blob": "real", "mine.pt": "real", "model.safetensors": "download"}


def test_a_cache_setting_does_not_exempt_the_project(guard, tmp_path, monkeypatch, unchanged):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    with guard():
        os.remove("notes.txt")


def test_a_child_programs_output_in_a_temporary_folder_is_removed(guard, unchanged):
    with guard() as active, tempfile.TemporaryDirectory(dir=".") as folder:
        subprocess.run(["cp", "notes.txt", folder], check=True)
    assert active.withheld == []


def test_large_checkpoints_are_sparse(guard, unchanged):
    state = {"large": torch.ones(8 << 20), "random": torch.get_rng_state(), "step": torch.tensor(3)}
    with guard(size=1 << 30):
        save(state, "old.pt")
        with open("stream.pt", "wb") as file:
            save(state, file)
        shutil.copy("old.pt", "best.pt")
        save_file(state, "a.safetensors", {"format": "pt"})
        for name in ("old.pt", "stream.pt", "best.pt", "a.safetensors"):
            assert os.stat(name).st_blocks * 512 < 4 << 20
            loaded = torch.load(name) if name.endswith(".pt") else load_file(name)
            assert loaded["large"].shape == state["large"].shape and loaded["step"] == 3
            assert torch.equal(loaded["random"], state["random"])
        buffer = io.BytesIO()
        save(state, buffer)
        assert torch.load(io.BytesIO(buffer.getvalue()))["large"].all()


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


def seen(folder):
    """As a script finds it, links and all."""
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        for parent, folders, files in os.walk(folder)
        for path in (Path(parent, name) for name in folders + files)
    }


def random_changes(seed):
    """Makes them in the working folder, and returns what came of each."""
    chance, outcomes = random.Random(seed), []
    names = [
        "old.pt",
        "notes.txt",
        "run",
        "run/inner",
        "run/model.pt",
        "latest",
        "latest/a",
        "a",
        "a/b",
        "run/inner/a.txt",
    ]
    changes = [
        lambda one, _: Path(one).write_bytes(chance.randbytes(4)),
        lambda one, _: Path(one).write_text(str(chance.random())),
        lambda one, _: Path(one).open("ab", buffering=0).write(b"+"),  # noqa: SIM115
        lambda one, _: os.mkdir(one),
        lambda one, _: os.remove(one),
        lambda one, _: os.rmdir(one),
        lambda one, _: shutil.rmtree(one),
        lambda one, other: os.symlink(other, one),
        os.rename,
        os.rename,
        shutil.copyfile,
    ]
    for _ in range(60):
        change, one, other = chance.choice(changes), chance.choice(names), chance.choice(names)
        try:
            change(one, other)
            outcomes.append((changes.index(change), one, other, seen(".")))
        except OSError:
            outcomes.append((changes.index(change), one, other, "failed"))
    return outcomes


@pytest.mark.parametrize("seed", range(25))
def test_the_script_sees_what_it_would_without_the_guard(guard, work, scratch, tmp_path, seed):
    before = snapshot()
    os.chdir(shutil.copytree(work, tmp_path / "unguarded", symlinks=True))
    expected = random_changes(seed)
    os.chdir(work)
    with guard(scratch=scratch):
        assert random_changes(seed) == expected
    assert snapshot().items() >= before.items()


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
