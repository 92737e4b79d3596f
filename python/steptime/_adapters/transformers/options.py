"""What becomes of from_pretrained's options that need a checkpoint, or kernels from elsewhere."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..._native import tracer
from ..._native.source import location

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_HEADER_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def available_attention(asked: Any) -> Any:
    """`asked` is a name, None, or a dict of them by sub-config."""
    if isinstance(asked, Mapping):
        return {part: available_attention(name) for part, name in asked.items()}
    if isinstance(asked, str) and "/" in asked and "flash" not in asked:  # the adapter for flash-attn serves that
        tracer.assume("attention", f"PyTorch's own fused attention stands in for {asked}.", location())
        return "sdpa"
    return asked


def _dtypes_in_header(name: str, hub: Mapping[str, Any]) -> list[str]:
    """Of the checkpoint's first file. Of one on the Hub, only the header is fetched."""
    subfolder = hub.get("subfolder") or ""
    if os.path.isdir(name):
        from safetensors import safe_open

        with safe_open(min(Path(name, subfolder).glob("model*.safetensors")), "pt") as file:
            return [file.get_slice(key).get_dtype() for key in sorted(file.keys())]
    if subfolder or hub.get("local_files_only"):
        return []
    import huggingface_hub

    files = huggingface_hub.get_safetensors_metadata(name, revision=hub.get("revision"), token=hub.get("token"))
    return [tensor.dtype for _, tensor in sorted(min(files.files_metadata.items())[1].tensors.items())]


def checkpoint_dtype(config: Any, name: object, hub: Mapping[str, Any]) -> Any:
    """What dtype="auto" means: the config's, else the weights', of which a sub-config is the next best witness."""
    if config.dtype:
        return config.dtype
    try:
        stored = [_HEADER_DTYPES.get(dtype) for dtype in _dtypes_in_header(str(name), hub)]
    except Exception:  # there may be no weights, no network or no access
        stored = []
    parts = [config.get_text_config(), *(getattr(config, key, None) for key in getattr(config, "sub_configs", ()))]
    if dtype := next(filter(None, [*stored, *(part.dtype for part in parts if part is not None)]), None):
        return dtype
    message = f"Neither the config of {name} nor its weights give a dtype, so float32 is taken; pass dtype= to choose."
    tracer.assume("precision", message, location(), warning=True)
    return torch.float32
