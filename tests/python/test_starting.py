"""What can stand in place of a script, and the trainers that launchers start."""

import json
import os

import pytest
from support import command, messages

STEP = """
import sys, torch
model = torch.nn.Linear(8, 8).cuda()
for _ in range(4):
    model(torch.ones(int(sys.argv[1].removeprefix("--rows=")), 8, device="cuda")).sum().backward()
"""


def answer(*arguments, **options):
    done = command(*arguments[:1], "--gpu", "h100", "--json", "-", *arguments[1:], **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_package_runs_as_a_module_with_joined_arguments(tmp_path):
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer" / "settings.py").write_text("")
    (tmp_path / "trainer" / "__main__.py").write_text("from . import settings\nassert __name__ == '__main__'" + STEP)
    plan = answer("plan", "-m", "trainer", "--vary=--rows==3,5", cwd=tmp_path)
    assert {entry["arguments"][0]: entry["samples_per_step"] for entry in plan["results"]} == {
        "--rows=3": 3,
        "--rows=5": 5,
    }


def test_a_console_script_is_found_by_name(tmp_path):
    (tmp_path / "fit-it").write_text("#!/usr/bin/env python" + STEP)
    (tmp_path / "fit-it").chmod(0o755)
    report = answer("estimate", "fit-it", "--", "7", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert report["results"][0]["samples_per_step"] == 7


def test_a_notebook_runs_without_its_shell_commands(tmp_path):
    cells = [
        ("markdown", "# No code"),
        ("code", "!touch ran \\\n  twice\n%env ROWS=6\n%matplotlib inline\nimport os, sys"),
        ("code", "%%bash\ntouch ran"),
        ("code", "%%time\nsys.argv.append(os.environ['ROWS'])" + STEP + "    model.bias.sum().item()"),
    ]
    notebook = {"cells": [{"cell_type": kind, "source": text.splitlines(keepends=True)} for kind, text in cells]}
    (tmp_path / "train.IPYNB").write_text(json.dumps(notebook))
    (result,) = answer("estimate", "train.IPYNB", cwd=tmp_path)["results"]
    assert result["samples_per_step"] == 6 and result["syncs"][0]["location"] == "train.IPYNB[3]:7"
    assert any("!touch, %matplotlib, %%bash" in entry["message"] for entry in result["assumptions"])
    assert not (tmp_path / "ran").exists()


TRAINER = """
import os, sys, torch
assert os.environ["LOCAL_RANK"] == "0"
torch.distributed.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.ones(int(sys.argv[-1]), 8, device="cuda")).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "last.pt")
"""


@pytest.mark.parametrize(
    ("words", "gpus"),
    [
        ("torchrun -- --nnodes 2 --nproc-per-node 4 t.py 3", 8),
        ("torchrun -- --standalone t.py 3", 1),
        ("torchrun --gpus 2 -- --nproc-per-node 8 t.py 3", 2),
        ("accelerate -- launch --num_processes 4 t.py 3", 4),
        ("-m accelerate.commands.launch -- --num_processes 2 t.py 3", 2),
        ("deepspeed -- --num_gpus 2 t.py 3", 2),
        ("run.sh -- 3", 3),
    ],
)
def test_a_launchers_trainer_is_traced_on_its_number_of_gpus(tmp_path, words, gpus):
    (tmp_path / "t.py").write_text(TRAINER)
    by_hand = "for r in 2 1 0; do RANK=$r LOCAL_RANK=$r WORLD_SIZE=3 nohup python t.py $1 > log 2>&1 & done"
    (tmp_path / "run.sh").write_text(by_hand)
    (result,) = answer("estimate", *words.split(), cwd=tmp_path)["results"]
    assert (result["gpus"], result["samples_per_step"]) == (gpus, 3 * gpus)
    assert sorted(os.listdir(tmp_path)) == ["run.sh", "t.py"]


INFERENCE = """
import torch
model = torch.nn.Linear(8, 8).cuda()
for _ in range(30):
    features = model(torch.ones(11, 8, device="cuda"))
open("rows", "w").write("5")
"""


@pytest.mark.parametrize(
    ("then", "samples"), [("python train.py $(cat rows); python train.py 7", 5), ("true", 11)], ids=["trains", "ends"]
)
def test_the_first_process_that_trains_is_traced_or_else_one_that_ran_a_model(tmp_path, then, samples):
    (tmp_path / "prepare.py").write_text(INFERENCE)
    (tmp_path / "train.py").write_text(STEP)
    (tmp_path / "run.sh").write_text(f"set -e; python prepare.py; {then}")
    (result,) = answer("estimate", "run.sh", cwd=tmp_path)["results"]
    assert result["samples_per_step"] == samples
    assert f"for {'train' if samples == 5 else 'prepare'}.py alone" in messages(result, "script")


@pytest.mark.parametrize("way", ["fork", "spawn"])
def test_a_trainer_in_a_multiprocessing_child_is_traced(tmp_path, way):
    start = f"multiprocessing.get_context('{way}').Process(target=exec, args=({STEP!r},))"
    code = f"import multiprocessing\nif __name__ == '__main__':\n    child = {start}; child.start(); child.join()"
    (tmp_path / "train.py").write_text(code)
    assert answer("estimate", "train.py", "--", "6", cwd=tmp_path)["results"][0]["samples_per_step"] == 6


def test_a_plan_follows_a_launcher_and_each_run_starts_from_the_real_disk(tmp_path):
    (tmp_path / "train.py").write_text(STEP)
    (tmp_path / "run.sh").write_text("set -e; mkdir out; python train.py $1; sleep 999")
    plan = answer("plan", "run.sh", "--vary=--rows==3,5", cwd=tmp_path)
    assert sorted(entry["samples_per_step"] for entry in plan["results"]) == [3, 5]


def test_a_childs_error_is_told_though_its_log_does_not_last(tmp_path):
    (tmp_path / "train.py").write_text("import torch; raise ValueError('no such split')")
    (tmp_path / "run.sh").write_text("python train.py > log 2>&1")
    done = command("estimate", "run.sh", "--gpu", "h100", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.endswith("train.py failed before its step was steady, with ValueError: no such split\n")


def test_measuring_follows_a_child_too_and_changes_nothing(tmp_path):
    (tmp_path / "train.py").write_text(STEP.replace("range(4)", "range(99)"))
    (tmp_path / "run.sh").write_text("mv train.py moved.py; python moved.py 4")
    done = command("measure", "run.sh", "--device", "cpu", "--steps", "3", "--json", "-", cwd=tmp_path)
    assert json.loads(done.stdout)["measured"]["step_ms"] > 0, done.stderr
    assert sorted(os.listdir(tmp_path)) == ["run.sh", "train.py"]


def test_a_child_gets_the_gpu_before_any_adapted_library_loads():
    from steptime import _adapters
    from steptime._run import children

    tables = [getattr(adapter, "PATCHES", {}) for adapter in vars(_adapters).values()]
    patched = {module.partition(".")[0] for table in tables for module in table}
    assert len(patched) > 5 and patched <= children.ADAPTED_LIBRARIES
