"""from_pretrained needs no weights, and generate() is timed token by token."""

import contextlib
import copy
import functools
import os
from types import ModuleType
from typing import Any

import torch

from .. import _tracer
from .._hooks import StepHooks
from .._imports import when_imported
from .._patches import Patches
from .._source import location
from .weights import note_no_weights

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# from_pretrained's options for reading and placing weights, which mean nothing without them.
_LOADING_OPTIONS = """
    _commit_hash _fast_init _from_auto _from_pipeline adapter_kwargs adapter_name allow_all_kernels device_mesh
    disable_mmap distributed_config from_flax from_tf fusion_config ignore_mismatched_sizes kernel_config
    kernels_mode key_mapping low_cpu_mem_usage max_memory mirror offload_buffers offload_folder offload_state_dict
    resume_download state_dict tp_plan tp_size tqdm_class trust_remote_code use_auth_token use_kernels
    use_safetensors variant weights_only
""".split()  # noqa: SIM905


def _device_of(device_map: Any) -> torch.device:
    places = set(map(str, device_map.values() if isinstance(device_map, dict) else [device_map]))
    if places == {"None"} or places == {"meta"}:
        return torch.get_default_device() if device_map is None else torch.device("meta")
    if len(places) > 1 or device_map in ("auto", "balanced", "sequential"):
        _tracer.assume("weights", "device_map puts the whole model on the GPU; offloading is not modelled.", location())
    return torch.device("cpu" if places == {"cpu"} else "cuda")


def _build_from_config(kind: Any, name: Any, *args: Any, config: Any = None, **options: Any) -> Any:
    import transformers

    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    for key in _LOADING_OPTIONS:
        options.pop(key, None)
    dtype = next(filter(None, (options.pop("dtype", None), options.pop("torch_dtype", None))), None)
    device = _device_of(options.pop("device_map", None))
    generation, wants_details = (
        options.pop("generation_config", None),
        options.pop("output_loading_info", False),
    )
    quantised = [options.pop(key, None) for key in ("quantization_config", "load_in_4bit", "load_in_8bit", "gguf_file")]
    attention = options.pop("attn_implementation", None)
    if config is None or isinstance(config, str | os.PathLike):
        config, options = kind.config_class.from_pretrained(config or name, return_unused_kwargs=True, **hub, **options)
        options.pop("name_or_path", None)
    config = copy.deepcopy(config)
    config.name_or_path = name
    if any(quantised) or getattr(config, "quantization_config", None):
        message = "Quantised weights are not modelled: the time and memory are those of the plain model."
        _tracer.assume("weights", message, location(), warning=True)
    attention = attention or config._attn_implementation
    if isinstance(attention, str) and "flash" in attention:
        _tracer.assume("attention", f"PyTorch's own fused attention stands in for {attention}.", location())
        attention = "sdpa"
    if attention is not None:
        options["attn_implementation"] = attention
    is_v4 = transformers.__version__.startswith("4.")
    if dtype == "auto" or (dtype is None and not is_v4):
        dtype = config.torch_dtype if is_v4 else config.dtype
    if args:
        raise TypeError("steptime cannot pass positional arguments through from_pretrained; give them by name")
    with device:
        model = kind._from_config(config, **{"torch_dtype" if is_v4 else "dtype": dtype or torch.float32}, **options)
    model.to(device)  # some constructors ignore the default device
    if model.can_generate():
        with contextlib.suppress(OSError, TypeError):  # many models have no such file
            model.generation_config = generation or transformers.GenerationConfig.from_pretrained(name, **hub)
    note_no_weights(name)
    details: dict[str, list[str]] = {
        key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")
    }
    return (model.eval(), details) if wants_details else model.eval()


def _patch_pretrained(patches: Patches, modeling: ModuleType) -> None:
    def from_pretrained(kind: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        return _build_from_config(kind, pretrained_model_name_or_path, *args, **options)

    patches.set(modeling.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


def _patch_generation(patches: Patches, hooks: StepHooks, generation: ModuleType) -> None:
    generate = generation.GenerationMixin.generate
    check_for_stop = generation.StoppingCriteriaList.__call__
    check_for_end = generation.EosTokenCriteria.__call__
    tokens = 0

    @functools.wraps(generate)
    def timed_generate(*args: Any, **kwargs: Any) -> Any:
        nonlocal tokens
        tokens = 0
        _tracer.assume("value", "No sequence ends early: generate() runs to its length limit.", location())
        with hooks.one_forward_pass():
            _tracer.mark_token(0)
            return generate(*args, **kwargs)

    def after_each_token(*args: Any, **kwargs: Any) -> Any:
        nonlocal tokens
        tokens += 1
        _tracer.mark_token(tokens)
        hooks.on_boundary(False)  # a long generation is no hang
        return check_for_stop(*args, **kwargs)

    if check_beams := getattr(generation.GenerationMixin, "_check_early_stop_heuristic", None):

        def beams_can_improve(*args: Any, **kwargs: Any) -> Any:
            return check_beams(*args, **kwargs).fill_(True)

        patches.set(generation.GenerationMixin, "_check_early_stop_heuristic", staticmethod(beams_can_improve))
    patches.set(generation.GenerationMixin, "generate", timed_generate)
    patches.set(generation.StoppingCriteriaList, "__call__", after_each_token)
    patches.set(
        generation.EosTokenCriteria,
        "__call__",
        lambda *args, **kwargs: check_for_end(*args, **kwargs).zero_(),
    )


def adapt(patches: Patches, hooks: StepHooks) -> None:
    when_imported(patches, "transformers.modeling_utils", functools.partial(_patch_pretrained, patches))
    when_imported(patches, "transformers.generation.utils", functools.partial(_patch_generation, patches, hooks))
