"""The steps that are measured: a name, which begins with the model's family, and how steps.py builds it.

They are short, since deep models repeat their layers, and all fit in 40 GB. A name decides whether its step is set
aside, so never rename a step, nor reuse a name for another.
"""

from typing import Any, NamedTuple


class Recipe(NamedTuple):
    builder: str  # a function of steps.py
    options: dict[str, Any]


def _text(kind: str, config: dict[str, Any], batch: int, length: int, **options: Any) -> Recipe:
    return Recipe("language_model", {"kind": kind, "config": config, "batch": batch, "length": length, **options})


def _generation(kind: str, config: dict[str, Any], batch: int, length: int) -> Recipe:
    return Recipe("generation", {"kind": kind, "config": config, "batch": batch, "length": length})


def _images(name: str, batch: int, **options: Any) -> Recipe:
    return Recipe("image_classifier", {"name": name, "batch": batch, **options})


def _decoder(layers: int, width: int, hidden: int, head: int = 128, words: int = 32000, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden, "vocab_size": words}
    return sizes | {"num_attention_heads": width // head, "num_key_value_heads": 8, "head_dim": head, **more}


_LLAMA_1B, _LLAMA_8B = _decoder(6, 2048, 8192, head=64), _decoder(4, 4096, 14336)
_MIXTRAL = _decoder(2, 2048, 7168, num_local_experts=8)
_QWEN_MOE = _decoder(2, 2048, 6144, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=768)
_T5 = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 6, "decoder_start_token_id": 0}
_BERT_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 8}

# Those that keep the GPU busy come first, while other cores are tracing. The last ones wait for the host.
EAGER_STEPS = {
    "llama-8b-bf16": _text("llama", _decoder(4, 4096, 14336, words=128256), 1, 4096),
    "llama-8b-lora": _text("llama", _LLAMA_8B, 4, 2048, lora=16),
    "llama-8b-lora-checkpointed": _text("llama", _LLAMA_8B, 2, 4096, lora=64, checkpointed=True),
    "llama-1b-bf16": _text("llama", _LLAMA_1B, 4, 2048),
    "llama-1b-amp": _text("llama", _LLAMA_1B, 8, 1024, amp=True),
    "llama-1b-checkpointed": _text("llama", _LLAMA_1B, 8, 2048, checkpointed=True),
    "llama-1b-long": _text("llama", _LLAMA_1B, 1, 16384),
    "llama-1b-padded": _text("llama", _LLAMA_1B, 8, 1024, padded=True),
    "qwen3-bf16": _text("qwen3", _decoder(6, 1024, 3072, words=151936), 4, 2048),
    "gpt2-amp": _text("gpt2", {}, 12, 1024, amp=True),
    "mixtral-grouped": _text("mixtral", _MIXTRAL | {"experts_implementation": "grouped_mm"}, 4, 2048),
    "qwen3moe-grouped": _text("qwen3_moe", _QWEN_MOE | {"experts_implementation": "grouped_mm"}, 4, 2048),
    "t5-padded-amp": _text("t5", _T5, 32, 512, amp=True, padded=True),
    "t5-padded-bf16": _text("t5", _T5, 64, 256, padded=True),
    "bert-base-padded-amp": _text("bert", {}, 32, 512, amp=True, padded=True),
    "bert-large-padded-bf16": _text("bert", _BERT_LARGE, 128, 128, padded=True),
    "vit-base-amp": _images("vit_base_patch16_224", 128),
    "vit-large-bf16": _images("vit_large_patch16_224", 64, amp=False),
    "swin-tiny-amp": _images("swin_tiny_patch4_window7_224", 128),
    "dit-xl-amp": Recipe("diffusion_transformer", {"width": 1152, "batch": 64, "length": 256, "amp": True}),
    "dit-long-bf16": Recipe("diffusion_transformer", {"width": 1024, "batch": 4, "length": 4096}),
    "resnet-50-amp": _images("resnet50", 256),
    "resnet-50-inference": _images("resnet50", 256, amp=False, training=False),
    "convnext-tiny-amp": _images("convnext_tiny", 128),
    "efficientnet-b0-amp": _images("efficientnet_b0", 256),
    "regnet-y032-amp": _images("regnety_032", 128),
    "llama-8b-generate": _generation("llama", _LLAMA_8B, 1, 512),
    "llama-1b-generate": _generation("llama", _LLAMA_1B, 32, 1024),
    "gpt2-generate": _generation("gpt2", {"n_layer": 6}, 8, 128),
    "llama-1b-lora-short": _text("llama", _LLAMA_1B, 1, 256, lora=8, reads_loss=True),
    "bert-base-short": _text("bert", {}, 8, 64, amp=True, padded=True, reads_loss=True),
    "t5-short": _text("t5", _T5, 4, 64, padded=True),
    "resnet-18-short": _images("resnet18", 16, reads_loss=True),
    "mobilenet-v3-short": _images("mobilenetv3_large_100", 32),
}

# The operator benchmark cannot replay Inductor's kernels, so the usual fused ones are timed as small steps.
_ROW_KERNELS = [(name, width) for name in ("rms_norm", "layer_norm", "gate") for width in (768, 4096)]
_ROW_KERNELS += [("rotary", 128), ("capped_loss", 50304)]
COMPILED_STEPS = {
    "llama-1b-compiled": _text("llama", _LLAMA_1B, 4, 2048, compiled=True),
    "llama-8b-compiled": _text("llama", _LLAMA_8B, 1, 4096, compiled=True),
    "dit-compiled": Recipe("diffusion_transformer", {"width": 1024, "batch": 64, "length": 256, "compiled": True}),
    **{f"{name}-{width}": Recipe("row_kernel", {"name": name, "width": width}) for name, width in _ROW_KERNELS},
}
STEPS = EAGER_STEPS | COMPILED_STEPS
