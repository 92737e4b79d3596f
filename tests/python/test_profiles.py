"""Profiler files, through the command. tests/cpp/profile_test.cpp has the cases worked by hand."""

import csv
import gzip
import json
import subprocess
import sys

import pytest
import steptime
from profile_files import as_gpu_run, profile_on_cpu, varied_step
from support import SAMPLES, command


def report_of(path, *arguments):
    done = command("estimate", path, "--estimator", "roofline", "--json", "-", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def time_of_each_call(result):
    return {row["name"]: row["ms"] / row["calls"] for row in result["operators"]}


@pytest.fixture(scope="module")
def recorded():
    return profile_on_cpu(varied_step("cpu"))


@pytest.fixture(scope="module")
def traced():
    with steptime.VirtualGpu("t4") as gpu:
        return gpu.trace(varied_step("cuda"))


def test_a_profile_is_priced_like_a_trace_of_the_same_step(recorded, traced, tmp_path):
    # So little bandwidth that every operator's time is its bytes, which its results' shapes and dtypes decide.
    device = json.loads((SAMPLES / "device-v1.json").read_text()) | {"memory_bandwidth_gb_s": 0.001}
    (tmp_path / "slow.json").write_text(json.dumps(device))
    (tmp_path / "run.json.gz").write_bytes(gzip.compress(json.dumps(recorded).encode()))
    ours = report_of(tmp_path / "run.json.gz", "--gpu", tmp_path / "slow.json")["results"][0]
    theirs = steptime.estimate(traced, gpu=str(tmp_path / "slow.json"), estimator="roofline").to_dict()["results"][0]
    assert ours["matmul_flops"] == theirs["matmul_flops"]
    assert ours["unmodelled"] == []
    # The CPU also copies, fills and adds for its own purposes, such as Adam's step counts.
    shared = {f"aten::{name}" for name in ("copy_", "fill_", "zero_", "add_", "_local_scalar_dense")}
    expected = {name: ms for name, ms in time_of_each_call(theirs).items() if name not in shared}
    assert len(expected) > 40
    assert {name: time_of_each_call(ours).get(name) for name in expected} == pytest.approx(expected, rel=0.01)


def test_products_are_sized_without_scalar_arguments(recorded, traced, tmp_path):
    path = tmp_path / "old.json"
    path.write_text(json.dumps(as_gpu_run(recorded, dropped=("Concrete Inputs", "Input Strides"))))
    result = report_of(path)["results"][0]
    assert result["gpu"] == "t4"
    assert result["matmul_flops"] == steptime.estimate(traced).to_dict()["results"][0]["matmul_flops"]
    assert result["memory"]["fits"] is None
    assert any("no scalar arguments" in entry["message"] for entry in result["assumptions"])


def test_memory_does_not_grow_with_the_file(tmp_path):
    sample = json.loads((SAMPLES / "profile.json").read_text())

    def peak_kib(steps):
        events = [
            {**event, "ts": event["ts"] + 2000 * step, "args": arguments | renumbered}
            for step in range(steps)
            for event in sample["traceEvents"]
            for arguments in [event.get("args", {})]
            for renumbered in [
                {"correlation": arguments["correlation"] + 10 * step} if "correlation" in arguments else {}
            ]
        ]
        (tmp_path / "run.json").write_text(json.dumps({**sample, "traceEvents": events}))
        # From a small parent, since a child's peak starts at its parent's.
        measure = "import os, sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], {}), 0)[2].ru_maxrss)"
        program = steptime._native.core.NATIVE / "bin" / "steptime"
        line = [sys.executable, "-S", "-c", measure, program, "estimate", tmp_path / "run.json"]
        done = subprocess.run(line, capture_output=True, text=True, check=True)
        assert "t4" in done.stdout, done.stderr
        return int(done.stdout.split()[-1])

    assert peak_kib(6000) - peak_kib(600) < 2048  # the file grows by 24 MiB


def test_public_profiles_give_their_published_gpu_time(reference):
    folder = reference / "measurements" / "traces"
    with (folder / "index.csv").open(newline="") as index:
        rows = list(csv.DictReader(index))
    assert rows
    for row in rows:
        report = report_of(folder / row["file"])
        published = float(row["step_gpu_busy_ms"] or row["total_gpu_busy_ms"])
        assert report["measured"]["gpu_busy_ms"] == pytest.approx(published, rel=0.02), row["file"]
        assert bool(report["results"]) == (row["dims"] == "True"), row["file"]
        assert bool(report["results"]) != ("record_shapes=True" in json.dumps(report)), row["file"]


def test_other_encodings_read_and_other_compressions_are_named(tmp_path):
    text = (SAMPLES / "profile.json").read_text()
    plain = report_of(SAMPLES / "profile.json", "--gpu", "h100")["results"]
    for name, data in {
        "little.json": text.encode("utf-16"),
        "packed.json.gz": gzip.compress(text.encode("utf-16")),
        "big.json": ("\ufeff" + text).encode("utf-16-be"),
    }.items():
        (tmp_path / name).write_bytes(data)
        assert report_of(tmp_path / name, "--gpu", "h100")["results"] == plain
    (tmp_path / "run.json.zst").write_bytes(b"\x28\xb5\x2f\xfd\x20\x02\x11\x00\x00{}")
    done = command("estimate", tmp_path / "run.json.zst", "--gpu", "h100")
    assert done.returncode == 2 and "compressed with zstd" in done.stderr
