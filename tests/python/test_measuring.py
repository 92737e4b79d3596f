"""measure, compare and the operator benchmark: inputs, refusals, and the CUDA side as far as it goes with no GPU."""

import csv
import ctypes
import json
import shutil

import jsonschema
import pytest
from support import ROOT, SAMPLES, SCHEMA, command
from test_real_devices import replay_outcomes

TRACE = SAMPLES / "trace-v1.json"
COMPARISON_SCHEMA = json.loads((ROOT / "data" / "comparison.schema.json").read_text())
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def report_of(*arguments, after=()):
    done = command(*arguments, "--json", "-", *after, env=ONE_THREAD)
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    jsonschema.validate(document, COMPARISON_SCHEMA)
    for report in document.get("reports", [document]):
        jsonschema.validate(report, SCHEMA)
    return document


def warnings_of(holder):
    return " ".join(entry["message"] for entry in holder["assumptions"] if entry["warning"])


def test_a_script_written_for_cuda_runs_on_the_cpu_and_leaves_a_profile(script, tmp_path):
    path = script("""
        device = torch.device("cuda:0")
        torch.cuda.set_device(device)
        with device:
            model = nn.Linear(32, 32)
        scaler, generator = torch.amp.GradScaler(), torch.Generator("cuda")
        assert isinstance(generator, torch.Generator) and scaler.is_enabled()
        optimizer = torch.optim.AdamW(model.to(0).parameters(), fused=True)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for x in torch.utils.data.DataLoader(torch.randn(800, 32), batch_size=8, pin_memory=True):
            start.record()
            with torch.autocast("cuda", torch.bfloat16), torch.cuda.stream(torch.cuda.Stream()):
                y = model(x.pin_memory().cuda(non_blocking=True) + torch.rand(32, device=0, generator=generator))
            assert y.dtype == torch.bfloat16
            scaler.scale(y.float().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            end.record()
            torch.cuda.synchronize()
            assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated() > 800 * 32 * 4
    """)
    report = report_of("measure", path, "--device", "cpu", "--steps", 3, "--profile", tmp_path / "p.json")
    calls = {row["name"]: row["calls"] for row in report["measured"]["operators"]}
    assert (report["results"], calls["aten::addmm"], calls["aten::_fused_adamw_"]) == ([], 1, 1)
    assert (report["measured"]["samples_per_step"], len(report["measured"]["steps_ms"])) == (8, 3)
    profiled = report_of("compare", tmp_path / "p.json")["measured"]
    assert profiled["method"] == "profile" and "--device cpu" in warnings_of(profiled)
    assert "aten::addmm" in [row["name"] for row in profiled["operators"]]


def test_a_short_script_is_measured_with_a_warning(script):
    loop = "model = nn.Linear(8, 8).cuda()\nfor _ in range(3): model(torch.ones(4, 8).cuda()).sum().backward()"
    measured = report_of("measure", script(loop), "--device", "cpu")["measured"]
    assert len(measured["steps_ms"]) == 2 and "ended early" in warnings_of(measured)


def test_a_saved_trace_is_replayed_and_its_profile_kept(tmp_path):
    kept = "--benchmarks", tmp_path / "kept.jsonl", "--profile", tmp_path / "profile.json"
    report = report_of("compare", TRACE, "--device", "cpu", "--steps", 1, *kept)
    measured, benchmark = report["measured"], report["results"][-1]
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert any(event.get("args", {}).get("Input Dims") for event in events)
    assert measured["method"] == "replay" and "not the whole step" in warnings_of(measured)
    assert {row["name"] for row in measured["operators"]} == {row["name"] for row in benchmark["operators"]}


def test_the_cuda_path_replays_every_operator_on_the_virtual_gpu():
    outcomes = replay_outcomes("virtual")
    assert {"_cudnn_rnn_backward", "cudnn_batch_norm_backward"} < set(outcomes)
    assert {name: failures for name, failures in outcomes.items() if any(failures)} == {}


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs the CUDA toolkit")
def test_the_direct_calls_compile_and_link():
    from steptime._native.build import direct_calls_library

    assert ctypes.CDLL(str(direct_calls_library())).steptime_direct_calls() != 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["measure", __file__], "needs a real GPU"),
        (["estimate", TRACE, "--gpu", "p4", "--estimator", "benchmark"], "needs a real p4"),
        (["calibrate", "--device", "tpu", "-o", "-"], "use cuda or cpu"),
        (["calibrate", "-o", "missing/device.json"], "cannot write"),
        (["measure", TRACE], "not a Python script"),
        (["measure", __file__, "--steps", "-1"], "cannot be negative"),
        (["compare", SAMPLES / "profile.json", "--profile", "again.json"], "a profiler file already"),
        (["compare", TRACE, "missing.py"], "cannot read missing.py"),
        (["compare", TRACE, "--benchmarks", "same.json", "--json", "./same.json"], "would be overwritten"),
        (["estimate", __file__, "--gpu", "t4", "--device", "cpu"], "does not go with --gpu t4"),
        (["estimate", TRACE, "--estimator", "benchmark", "--benchmarks", TRACE], "not a steptime-benchmarks file"),
        (["trace", __file__, "-o", "-"], "either --gpu"),
    ],
)
def test_refusals_name_their_cause(arguments, message):
    done = command(*arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr


def test_public_profiles_compare_together_and_price_for_another_gpu(reference):
    folder = reference / "measurements" / "traces"
    index = list(csv.DictReader((folder / "index.csv").read_text().splitlines()))
    smallest = sorted(index, key=lambda row: (folder / row["file"]).stat().st_size)[:6]
    document = report_of("compare", *(folder / row["file"] for row in smallest), "--no-benchmark")
    for row, report in zip(smallest, document["reports"], strict=True):
        expected = float(row["step_gpu_busy_ms"] or row["total_gpu_busy_ms"])
        assert report["measured"]["gpu_busy_ms"] == pytest.approx(expected, rel=0.02)
        assert report["results"] or warnings_of(report["measured"])
    priced = [row for row, report in zip(smallest, document["reports"], strict=True) if report["results"]]
    assert document["summary"][0]["inputs"] == len(priced)
    elsewhere = report_of("estimate", folder / priced[0]["file"], "--gpu", "b200")
    assert elsewhere["results"][0]["gpu"] == "b200-sxm-180gb" != elsewhere["measured"]["gpu"]
