"""A guarded script sees the disk as an unguarded one would."""

import os
import random
import shutil
from pathlib import Path

import pytest
from guarded_files import WEIGHTS, snapshot
from torch import save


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
