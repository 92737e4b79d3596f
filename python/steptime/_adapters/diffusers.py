"""diffusers' own from_pretrained runs, with made-up weights in place of the checkpoint's."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._patching.patches import Patches
from .weights import made_up, note_no_weights, on_one_device

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.pth", "*.msgpack", "*.onnx", "*.onnx_data", "*.gguf")


def _from_pretrained(load: Callable[..., Any], kind: Any, pretrained_model_name_or_path: Any, **options: Any) -> Any:
    options["device_map"] = on_one_device(options.get("device_map"))
    options.pop("use_flashpack", None)  # a file format
    parallelism = options.pop("parallel_config", None)  # the loader would read each rank's part from the file
    loaded = load(kind, pretrained_model_name_or_path, **options)
    if parallelism is not None:
        (loaded[0] if isinstance(loaded, tuple) else loaded).enable_parallelism(config=parallelism)
    note_no_weights(pretrained_model_name_or_path)
    return loaded


def _load_weights(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(load).bind(*args, **kwargs)
    given = call.arguments
    weights = given["model"].state_dict()
    for name, parameter in given["model"].named_parameters(remove_duplicate=False):
        is_plain = type(parameter) is torch.nn.Parameter
        weights[name] = made_up(parameter.shape, parameter.dtype if is_plain else given.get("dtype") or torch.float32)
    given.update(state_dict=weights, loaded_keys=list(weights))
    if given.get("is_parallel_loading_enabled"):  # the tracer follows one thread
        given["is_parallel_loading_enabled"] = False
    return load(*call.args, **call.kwargs)


def _quantiser_of_plain_weights(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return make(*args, **kwargs | {"pre_quantized": False})


def _patch_models(patches: Patches, modeling: ModuleType) -> None:
    for name in "_fetch_index_file", "_fetch_index_file_legacy":
        patches.set(modeling, name, lambda *_, **__: None)
    patches.set(modeling, "_get_model_file", lambda *_, **__: "made-up weights")
    patches.set(modeling, "load_state_dict", lambda *_, **__: {})
    patches.wrap(modeling.ModelMixin, "from_pretrained", _from_pretrained)
    patches.wrap(modeling.ModelMixin, "_load_pretrained_model", _load_weights)
    patches.wrap(modeling.DiffusersAutoQuantizer, "from_config", _quantiser_of_plain_weights)


def _download_no_weights(download: Callable[..., Any], *args: Any, **options: Any) -> Any:
    options["ignore_patterns"] = [*(options.get("ignore_patterns") or ()), *_WEIGHT_FILES]
    return download(*args, **options)


def _patch_pipelines(patches: Patches, pipelines: ModuleType) -> None:
    patches.wrap(pipelines, "snapshot_download", _download_no_weights)


PATCHES = {"diffusers.models.modeling_utils": _patch_models, "diffusers.pipelines.pipeline_utils": _patch_pipelines}
