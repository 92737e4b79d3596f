"""A script and its children see the disk as they would without the guard, and the real one stays as it was."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from guarded_files import HAS_LANDLOCK, output_of, python, run_guarded, shell, snapshot, take_landlock_away

RANDOM_CHANGES = Path(__file__).with_name("random_changes.py")


def on_a_real_disk(work, *arguments):
    copy = shutil.copytree(work, work.with_name("unguarded"), symlinks=True)
    return subprocess.run([sys.executable, RANDOM_CHANGES, *arguments], cwd=copy, capture_output=True, text=True).stdout


@pytest.mark.parametrize("seed", range(int(os.environ.get("STEPTIME_SEEDS", 12))))
def test_random_changes_look_real_and_do_not_last(work, unchanged, tmp_path, seed):
    arguments = str(seed), "80"
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if seed % 2 else tmp_path
    ) as scratch:  # another file system, or not
        settings = {"env": {"TMPDIR": scratch}, "preexec_fn": take_landlock_away if seed % 4 < 2 else None}
        seen = output_of(sys.executable, RANDOM_CHANGES, *arguments, **settings)
        assert not os.listdir(scratch)
    assert seen.splitlines() == on_a_real_disk(work, *arguments).splitlines()


@pytest.mark.parametrize("seed", [100, 101])
def test_a_kill_changes_nothing(work, unchanged, seed):
    done = run_guarded(sys.executable, RANDOM_CHANGES, seed, 40, "kill", preexec_fn=take_landlock_away)
    assert done.returncode == 1 and "signal 9" in done.stderr
    assert done.stderr.startswith(on_a_real_disk(work, str(seed), "40"))


@pytest.mark.parametrize("seed", [200, 201, 202])
def test_a_kept_folder_ends_as_it_would_without_the_guard(work, seed):
    expected = on_a_real_disk(work, str(seed), "80")
    assert output_of(sys.executable, RANDOM_CHANGES, seed, 80, options=["--keep", "."]) == expected
    assert subprocess.run(["diff", "-r", "--no-dereference", ".", "../unguarded"]).returncode == 0


def test_only_the_kept_folder_keeps_changes(work):
    before = snapshot("run")
    shell(
        """mkdir -p out/logs; echo 1 > out/logs/a; rm -r out; mkdir -p out/logs
        echo 2 > draft; mv draft out/logs/b; mv run out/logs/run; ln notes.txt out/logs/link; echo 3 > out/logs/link
        ln -s ../../old.pt out/logs/symlink; echo 4 > out/logs/symlink; echo 5 > out/c""",
        options=["--keep", "out/logs"],
    )
    assert sorted(os.listdir("out/logs")) == ["b", "link", "run", "symlink"]
    assert os.listdir("out") == ["logs"]
    assert Path("out/logs/b").read_text() == "2\n"
    assert Path("out/logs/run/inner/a.txt").read_text() == "real"
    assert Path("notes.txt").read_text() == Path("old.pt").read_text() == "real"
    assert snapshot("run") == before


def test_kept_folders_may_be_nested(work):
    shell("mkdir -p out/logs; echo 1 > out/logs/a", options=["--keep", "out", "--keep", "out/logs"])
    assert Path("out/logs/a").read_text() == "1\n"


def test_a_file_cannot_be_kept(work):
    done = run_guarded("/bin/true", options=["--keep", "notes.txt"])
    assert done.returncode == 2 and "cannot keep 'notes.txt'" in done.stderr


@pytest.mark.parametrize(
    "escape",
    [
        "subprocess.run(['rm', 'old.pt'], env={}, check=True)",
        "os.environ.clear(); os.system('rm old.pt')",
        "os.environ['LD_PRELOAD'] = ''; os.waitpid(os.posix_spawnp('rm', ['rm', 'old.pt'], os.environ), 0)",
        "subprocess.run([sys.executable, '-I', '-S', '-c', 'import os; os.remove(\"old.pt\")'])",
        "ctypes.CDLL('libc.so.6').unlink(b'old.pt')",
        "os.remove(f'/proc/self/fd/{os.open(\".\", os.O_RDONLY)}/old.pt')",
    ],
)
def test_the_guard_follows_without_landlock(unchanged, escape):
    code = f"import ctypes, os, subprocess, sys; {escape}; print(os.path.exists('old.pt'))"
    assert python(code, preexec_fn=take_landlock_away) == "False\n"


def test_a_spawned_programs_output_file_is_in_the_overlay(unchanged):
    code = """
        import os
        output = os.POSIX_SPAWN_OPEN, 1, "notes.txt", os.O_WRONLY | os.O_TRUNC, 0
        os.waitpid(os.posix_spawn("/bin/echo", ["echo", "new"], os.environ, file_actions=[output]), 0)
        print(open("notes.txt").read(), end="")
    """
    assert python(code, preexec_fn=take_landlock_away) == "new\n"


HARMFUL = """
#include <arpa/inet.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
int main() {
  int reads = fopen("old.pt", "r") != 0, writes = fopen("old.pt", "w") != 0;
  int connects = socket(AF_INET, SOCK_STREAM, 0) >= 0;
  printf("%d %d %d %d %d\\n", reads, writes, !unlink("notes.txt"), !chmod("run", 0), connects);
}
"""


@pytest.mark.parametrize("start", ["subprocess.run([program])", "os.waitpid(os.posix_spawn(program, ['a'], {}), 0)"])
def test_a_static_program_can_only_read(unchanged, tmp_path, start):
    subprocess.run(["cc", "-static", "-o", tmp_path / "static", "-xc", "-"], input=HARMFUL, text=True, check=True)
    code = f"import os, subprocess; program = '{tmp_path}/static'; {start}; exit(1)"
    done = run_guarded(sys.executable, "-c", code, preexec_fn=take_landlock_away)
    assert done.stderr.startswith("1 0 0 0 0\n")
    assert done.stderr.endswith(f"could only read the real disk: {tmp_path}/static\n")


@pytest.mark.skipif(not HAS_LANDLOCK, reason="this kernel has no Landlock")
def test_landlock_stops_what_goes_around_the_guard(unchanged):
    code = "import _ctypes, ctypes; print(ctypes.CDLL(None, handle=_ctypes.dlopen('libc.so.6')).unlink(b'old.pt'))"
    assert python(code) == "-1\n"


def test_new_programs_libraries_modules_and_sockets_work(unchanged):
    code = """
        import ctypes, os, subprocess, sys
        from multiprocessing.connection import Client, Listener
        from pathlib import Path
        Path("a.c").write_text("int seven() { return 7; } int main() { return 5; }")
        subprocess.run("cc -shared -fPIC a.c -o a.so && mkdir bin && cc a.c -o bin/five", shell=True, check=True)
        Path("notes.txt").write_text('#!/bin/sh\\necho "$0"')
        os.chmod("notes.txt", 0o755)
        Path("made.py").write_text("nine = 9")
        import made
        five = subprocess.run("five", env={"PATH": "bin"}).returncode
        print(ctypes.CDLL("./a.so").seven(), five, made.nine, flush=True)
        subprocess.run("./notes.txt")
        with Listener("socket", "AF_UNIX") as listener:
            Client(listener.address).send(listener.address)
            print(listener.accept().recv())
    """
    assert python(code) == "7 5 9\n./notes.txt\nsocket\n"


def test_emptying_the_temporary_folder_spares_the_overlay(unchanged, tmp_path):
    (tmp_path / "tmp").mkdir()
    assert shell('echo new > old.pt; rm -rf "$TMPDIR"/*; cat old.pt', env={"TMPDIR": str(tmp_path / "tmp")}) == "new\n"


def test_the_users_own_log_gets_the_output(work):
    with open("log", "w") as log:
        print("before", file=log, flush=True)
        line = [sys.executable, "-m", "steptime", "estimate", "/bin/sh", "--gpu", "h100", "--", "-c"]
        subprocess.run([*line, "echo during > /dev/stderr"], stderr=log)
    assert Path("log").read_text().startswith("before\nduring\n")


def test_a_large_data_set_is_read_in_place(work, tmp_path):
    Path("tokens.bin").write_bytes(b"\1" * (65 << 20))
    code = """
        import os, numpy, subprocess
        def scratch_mib():
            return int(subprocess.check_output('du -sm "$STEPTIME_GUARD/overlay/inodes"', shell=True).split()[0])
        tokens = numpy.memmap("tokens.bin")  # which opens it for update
        tokens[0] = 2
        os.rename("tokens.bin", "moved.bin"); os.chmod("moved.bin", 0o600); os.link("moved.bin", "linked.bin")
        with open("moved.bin", "r+b", buffering=0) as file:
            print(tokens[:2], file.read(1), scratch_mib() < 8)
            file.write(b"\\3")
        print(open("linked.bin", "rb").read(3), scratch_mib() > 64)
    """
    assert python(code) == "[2 1] b'\\x01' True\nb'\\x01\\x03\\x01' True\n"
    assert Path("tokens.bin").read_bytes() == b"\1" * (65 << 20)


def test_a_full_scratch_disk_is_named(unchanged, tmp_path):
    """A full file system needs root to make, so a library stands in for one."""
    source = """
        #include <errno.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        ssize_t write(int file, const void* bytes, size_t size) {
          return size == 12345 ? (errno = ENOSPC, -1) : syscall(SYS_write, file, bytes, size);
        }
    """
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", tmp_path / "full.so", "-xc", "-"], input=source, text=True, check=True
    )
    done = run_guarded(
        "/bin/sh", "-c", f"LD_PRELOAD=$LD_PRELOAD:{tmp_path}/full.so dd if=/dev/zero of=a bs=12345 count=1"
    )
    assert done.returncode == 2 and "the scratch disk is full" in done.stderr and "TMPDIR" in done.stderr


def test_shared_memory_is_neither_changed_nor_left():
    with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as real:
        real.write(b"real")
        code = f"""
            import os
            from _posixshmem import shm_open, shm_unlink
            name = "/{Path(real.name).name}"
            os.write(shm_open(name, os.O_RDWR), b"R")
            os.write(shm_open(name + "-new", os.O_RDWR | os.O_CREAT), b"new")
            print([os.read(shm_open(each, os.O_RDONLY), 9) for each in (name, name + "-new")])
            shm_unlink(name)
        """
        assert python(code) == "[b'Real', b'new']\n"
        assert Path(real.name).read_bytes() == b"real"
        assert not os.path.exists(real.name + "-new")


def test_signals_stay_within_the_tree():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as real_run:
        assert shell(f"kill -9 {real_run.pid}; sleep 99 & kill -9 $!; wait $! 2>/dev/null || echo $?") == "137\n"
        real_run.stdin.close()
        assert real_run.wait() == 0


def test_another_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customised = 1")
    assert python("print(customised)", env={"PYTHONPATH": str(tmp_path)}) == "1\n"
