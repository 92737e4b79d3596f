"""However steptime ends, it leaves no process and no made-up checkpoint. These are real processes and signals."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import command

STUBBORN = """
    import os, signal, subprocess, sys
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    os.makedirs("out/checkpoint-1")
    torch.save(torch.ones(3).cuda(), "out/checkpoint-1/model.pt"); torch.save(torch.ones(3).cuda(), "last.pt")
    os.symlink("last.pt", "best.pt")
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
    daemon = subprocess.Popen(["sleep", "999"], start_new_session=True)
    with open(sys.argv[1], "w") as pipe:
        print(os.getpid(), daemon.pid, *(worker.pid for worker in batches._workers), file=pipe)
    while True:
        signal.pause()
"""


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start(script, tmp_path):
    """Runs steptime on the stubborn script until that has saved, and returns it with the script's processes."""
    for folder in "work", "temporary", "kept":
        (tmp_path / folder).mkdir()
    os.mkfifo(tmp_path / "kept/pipe")

    def run(*words, before=()):
        line = [*before, sys.executable, "-m", "steptime", *words, script(STUBBORN), "--gpu", "h100"]
        process = subprocess.Popen(
            [*line, "--keep", tmp_path / "kept", "--", tmp_path / "kept/pipe"],
            cwd=tmp_path / "work",
            env={**os.environ, "TMPDIR": str(tmp_path / "temporary")},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        return process, [int(word) for word in (tmp_path / "kept/pipe").read_text().split()]

    return run


def scratch_in(tmp_path):
    return list(tmp_path.glob("temporary/steptime-*"))


@pytest.mark.parametrize(
    ("word", "send", "ending"),
    [
        ("estimate", os.kill, signal.SIGTERM),
        ("estimate", os.killpg, signal.SIGHUP),
        ("estimate", os.kill, signal.SIGKILL),
        ("estimate", os.killpg, signal.SIGKILL),
        ("plan", os.kill, signal.SIGINT),
        ("plan", os.kill, signal.SIGKILL),
    ],
)
def test_nothing_outlives_steptime(start, tmp_path, word, send, ending):
    process, others = start(word)
    assert len(others) == 4 and all(map(is_running, others))
    send(process.pid, ending)
    assert process.wait(60) == (-ending if ending == signal.SIGKILL else 128 + ending)
    if ending == signal.SIGKILL:
        wait_until(lambda: not scratch_in(tmp_path))
    assert not any(map(is_running, others)) and not scratch_in(tmp_path) and not os.listdir(tmp_path / "work")


def test_the_next_run_cleans_up_after_a_kill_of_every_process(start, script, tmp_path):
    process, others = start("estimate")
    keeper = int(Path(f"/proc/{others[0]}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(process.pid, signal.SIGSTOP)
    for victim in keeper, others[1], -process.pid:
        os.kill(victim, signal.SIGKILL)
    process.wait()
    assert scratch_in(tmp_path) and not list(tmp_path.glob("work/**/*.pt"))
    command("estimate", script(""), "--gpu", "h100", env={"TMPDIR": str(tmp_path / "temporary")})
    assert not scratch_in(tmp_path) and not os.listdir(tmp_path / "work")


def test_nohup_is_obeyed(start):
    process, _ = start("estimate", before=["nohup"])
    ignored = int(Path(f"/proc/{process.pid}/status").read_text().partition("SigIgn:")[2].split()[0], 16)
    assert ignored & 1 << (signal.SIGHUP - 1)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM


LIMITED = """
    import resource
    x = torch.ones(8, device="cuda").neg_()
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (50 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
"""


@pytest.mark.parametrize(
    "greed", ["bytearray(1 << 30)", "torch.ones(1 << 30, dtype=torch.int32)", "while True: x.neg_()"]
)
def test_running_out_of_host_memory(script, greed):
    done = command("estimate", script(f"{LIMITED}    {greed}"), "--gpu", "h100")
    assert done.returncode == 2 and "this machine ran out of memory" in done.stderr


def test_an_exception_that_native_code_cannot_pass_on_is_no_abort(script, tmp_path):
    source = '#include <stdexcept>\nextern "C" void refuse() { throw std::runtime_error("not modelled"); }'
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-o", tmp_path / "a.so", "-xc++", "-"], input=source, text=True, check=True
    )
    done = command("estimate", script(f"import ctypes; ctypes.CDLL('{tmp_path}/a.so').refuse()"), "--gpu", "h100")
    assert done.returncode == 1 and done.stderr.endswith("steptime: native code failed: not modelled\n")
