"""Traces each case once, into a folder that later fits read until the tracer changes."""

import functools
import hashlib
import importlib
import importlib.metadata
import json
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import steptime

from .fine_tuning import fms_step
from .sharded import fms_fsdp_step, foundry_step, titan_step
from .small_gpt import small_gpt_step
from .steps import Row, Step, device_named, load_recipes

ROOT = Path(__file__).parents[3]
TRACER_SOURCES = ("tracer/**/*", "python/binding/*", "python/steptime/**/*.py", "tools/accuracy/importers/*.py")
TRACED_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "peft", "bitsandbytes", "liger_kernel", "torchao")


def _torchvision_step(row: Row) -> Callable[[], None]:
    """A row of tvbench, which the folder's recipes do not cover."""
    import torch
    import torchvision

    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    dtype = torch.float16 if row["precision"] == "fp16" else torch.float32
    training, batch, size = row["mode"] == "train", int(row["batch"]), int(row["size"])
    with torch.device("cuda"):
        model = torchvision.models.get_model(row["model"]).to(dtype).train(training)
    images = torch.empty(batch, 3, size, size, dtype=dtype)
    labels = torch.zeros(batch, dtype=torch.long, device="cuda")

    def step() -> None:
        model.zero_grad()
        with torch.set_grad_enabled(training):
            logits = model(images.cuda())
        if training:
            torch.nn.functional.cross_entropy(logits, labels).backward()
        torch.cuda.synchronize()

    return step


def _llama_step(row: Row) -> Callable[[], None]:
    """An inference row of optimum, likewise. The library of the time returned float32 logits."""
    import torch
    import transformers

    width, hidden, layers = (5120, 13824, 40) if "13b" in row["model"] else (4096, 11008, 32)
    config = transformers.AutoConfig.for_model(
        "llama", hidden_size=width, intermediate_size=hidden, num_hidden_layers=layers, num_attention_heads=width // 128
    )
    attention = "eager" if json.loads(row["extra"])["attn"] == "eager" else "sdpa"
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=torch.float16
        )
        ids = torch.ones(int(row["batch"]), int(row["size"]), dtype=torch.long)
    model.eval()

    def step() -> None:
        with torch.no_grad():
            model(ids, attention_mask=torch.ones_like(ids)).logits.float()
        torch.cuda.synchronize()

    return step


@functools.cache
def tracer_version() -> str:
    """A hash of what decides a trace: the tracer's sources, these recipes, and the versions of the libraries."""
    digest = hashlib.sha256()
    for pattern in TRACER_SOURCES:
        for path in sorted(path for path in ROOT.glob(pattern) if path.is_file()):
            digest.update(path.read_bytes())
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    digest.update(json.dumps([installed.get(name) for name in TRACED_LIBRARIES]).encode())
    return digest.hexdigest()[:16]


def trace_path(cache: Path, step: Step) -> Path:
    return cache / f"tracer-{tracer_version()}" / f"{step.trace_key}.json"


def _trace(recipes: dict[str, Any], build: Callable[[Row], Callable[[], None]], step: Step, path: Path) -> None:
    try:
        with warnings.catch_warnings(), steptime.VirtualGpu(device_named(step.gpu), step.gpus) as gpu:
            warnings.simplefilter("ignore")
            trace = gpu.trace(build(step.row))
    except (recipes["ModelChanged"], recipes["language"]["NoRecipe"]):
        return path.with_suffix(".changed").touch()
    if step.compiled and not trace.to_dict().get("compiled"):
        raise RuntimeError(f"{step.name} ran eagerly: {trace.to_dict()['assumptions']}")
    trace.save(path)


def _trace_apart(*arguments: Any) -> None:
    """In a fork, for recipes whose libraries leave patches behind."""
    with steptime.VirtualGpu():  # imported once, for all the forks
        for library in (
            "bitsandbytes",
            "peft",
            "liger_kernel.transformers",
            "transformers.models.mixtral.modeling_mixtral",
        ):
            importlib.import_module(library)
    child = multiprocessing.get_context("fork").Process(target=_trace, args=arguments)
    child.start()
    child.join()
    if child.exitcode:
        raise RuntimeError("the step could not be traced")


def trace_steps(folder: Path, cache: Path, steps: Iterable[Step]) -> list[Step]:
    """The steps that have a trace. The others' models are no longer in their library, or have no recipe."""
    recipes = load_recipes(folder)
    own = {"tvbench": _torchvision_step, "optimum": _llama_step, "llmfoundry": foundry_step, "rasbt": small_gpt_step}
    own |= dict.fromkeys(("torchtitan", "titan_parallel", "torchao_float8"), functools.partial(titan_step, folder))
    own |= dict.fromkeys(("peft_llama", "modded", "cs336"), recipes["language"]["build"])
    own |= dict.fromkeys(("fms", "fms_quantized"), functools.partial(fms_step, recipes["language"]["FMS_MODELS"]))
    own["fms_fsdp"] = functools.partial(fms_fsdp_step, folder)
    # The forks come first: autograd refuses one after any backward pass.
    steps = list(steps)
    for step in sorted(steps, key=lambda step: step.suite != "fms"):
        path = trace_path(cache, step)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() and not path.with_suffix(".changed").exists():
            print(f"tracing {step.name}", file=sys.stderr, flush=True)
            trace = _trace_apart if step.suite == "fms" else _trace
            trace(recipes, own.get(step.row["source"], recipes["build"]), step, path)
    return [step for step in steps if trace_path(cache, step).exists()]
