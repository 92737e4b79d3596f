"""steptime under a limit on its own memory, as `ulimit -v` sets."""

import subprocess
import sys

import pytest


def limited(kib, *arguments):
    line = ["bash", "-c", f'ulimit -v {kib} && exec "$@"', "-", sys.executable, "-m", "steptime", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=600)


def test_the_virtual_gpu_leaves_the_limit_to_the_script(script):
    path = script("""
        import mmap
        weights = [torch.empty(8 << 30, dtype=torch.uint8, device="cuda") for _ in range(8)]
        assert len({weight.data_ptr() for weight in weights}) == 8
        data_set = mmap.mmap(-1, 12 << 30, mmap.MAP_PRIVATE, mmap.PROT_READ)
        model = nn.Linear(8, 8).cuda()
        for _ in range(8):
            model(torch.ones(4, 8, device="cuda")).sum().backward()
    """)
    done = limited(24 << 20, "estimate", path, "--gpu", "h100")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("values", "cause"), [(4_000_000, "too little memory"), (6_000_000, "more than the limit")])
def test_a_file_of_many_small_values_is_refused_before_it_is_parsed(tmp_path, values, cause):
    (tmp_path / "data.json").write_text("[" + "{}," * values + "{}]")
    done = limited(300_000, "diff", tmp_path / "data.json", tmp_path / "data.json")
    assert done.returncode == 2
    assert cause in done.stderr
