"""Builds the catalogue's steps, in the same way on the real GPU and the virtual one. Weights are made on the GPU."""

import contextlib
from collections.abc import Callable
from typing import Any

import peft
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from .catalogue import STEPS

Step = Callable[[], object]
NEW_TOKENS = 8  # each adds as much to a profile as a forward pass does
ROW_ELEMENTS = 2**27  # enough that the host keeps ahead of the GPU


def build_step(name: str) -> Step:
    torch.manual_seed(0)
    with torch.device("cuda"):
        step: Step = globals()[STEPS[name].builder](**STEPS[name].options)
    return step


def _training(model: nn.Module, loss_of_batch: Callable[[], Tensor], amp: bool, reads_loss: bool = False) -> Step:
    """The rate is tiny, so that values, on which power and the routing of experts depend, stay as they began."""
    model.cuda().train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-7, fused=None if amp else True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=amp):
            loss = loss_of_batch()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if reads_loss:
            loss.item()

    return step


def _dtype(amp: bool) -> torch.dtype:
    return torch.float32 if amp else torch.bfloat16


def _transformer(kind: str, config: dict[str, Any], dtype: torch.dtype) -> Any:
    auto = {"t5": "AutoModelForSeq2SeqLM", "bert": "AutoModelForMaskedLM"}.get(kind, "AutoModelForCausalLM")
    return getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **config), dtype=dtype)


def language_model(
    kind: str,
    config: dict[str, Any],
    batch: int,
    length: int,
    *,
    amp: bool = False,
    padded: bool = False,
    lora: int = 0,
    checkpointed: bool = False,
    compiled: bool = False,
    reads_loss: bool = False,
) -> Step:
    model = _transformer(kind, config | {"use_cache": False}, _dtype(amp))
    tokens = torch.randint(100, 30000, (batch, length))
    inputs = {"input_ids": tokens, "labels": tokens}
    if padded:
        lengths = torch.linspace(length // 2, length, batch)
        inputs["attention_mask"] = (torch.arange(length) < lengths[:, None]).long()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if compiled:
        for layer in model.model.layers:  # they share one graph, so this compiles in a fraction of the time
            layer.compile()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
    return _training(model, lambda: model(**inputs).loss, amp, reads_loss)


class _RanOn(Exception):
    """Ends a generate() that has passed its length limit."""


def generation(kind: str, config: dict[str, Any], batch: int, length: int) -> Step:
    model = _transformer(kind, config, torch.bfloat16).eval()
    prompt = torch.randint(100, 30000, (batch, length))
    options = {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0, "do_sample": False}
    passes = 0

    def count_pass(*_: object) -> None:
        """generate() asks the GPU whether it has finished, and the stand-in CUDA runtime, having no values, says no."""
        nonlocal passes
        passes += 1
        if passes > NEW_TOKENS + 2:
            raise _RanOn

    def step() -> None:
        nonlocal passes
        passes = 0
        with contextlib.suppress(_RanOn):
            model.generate(prompt, **options, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)

    model.lm_head.register_forward_pre_hook(count_pass)
    return step


def image_classifier(name: str, batch: int, amp: bool = True, training: bool = True, reads_loss: bool = False) -> Step:
    model: Any = timm.create_model(name)
    model.to("cuda", _dtype(amp), memory_format=torch.channels_last).eval()
    images = torch.randn(batch, 224, 224, 3, dtype=_dtype(amp)).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (batch,))
    if training:
        return _training(model, lambda: F.cross_entropy(model(images), labels), amp, reads_loss)
    return torch.no_grad()(lambda: model(images))


class DiffusionBlock(nn.Module):
    """A transformer's block whose norms are shifted and scaled by the time step, as in DiT (Peebles and Xie, 2023)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.attention = nn.MultiheadAttention(width, 16, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(time).chunk(6, -1)
        normed = self.norm(x) * (1 + scale) + shift
        x = x + gate * self.attention(normed, normed, normed, need_weights=False)[0]
        return torch.add(x, mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift))


def diffusion_transformer(width: int, batch: int, length: int, amp: bool = False, compiled: bool = False) -> Step:
    blocks = nn.ModuleList(DiffusionBlock(width) for _ in range(8)).to(_dtype(amp))
    latents, time = (torch.randn(batch, rows, width, dtype=_dtype(amp)) for rows in (length, 1))
    if compiled:
        for block in blocks:
            block.compile()

    def loss_of_batch() -> Tensor:
        noise = torch.randn_like(latents)
        x = latents + noise
        for block in blocks:
            x = block(x, time)
        return F.mse_loss(x, noise)

    return _training(blocks, loss_of_batch, amp)


def _rotary(x: Tensor, turns: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * turns.detach().cos() + torch.cat([-second, first], -1) * turns.detach().sin()


def _capped_loss(x: Tensor, _: Tensor) -> Tensor:
    return F.cross_entropy(30 * torch.tanh(x.float() / 30), torch.arange(len(x), device="cuda") % x.shape[1])


_ROW_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight),
    "layer_norm": lambda x, weight: F.layer_norm(x, weight.shape, weight, weight),
    "gate": lambda x, _: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "rotary": _rotary,
    "capped_loss": _capped_loss,
}


def row_kernel(name: str, width: int) -> Step:
    """One compiled function of a language model, forward and backward."""
    x, weight = (torch.randn(sizes, dtype=torch.bfloat16) for sizes in ((ROW_ELEMENTS // width, width), width))
    gradient = torch.randn_like(_ROW_FUNCTIONS[name](x, weight))
    compiled = torch.compile(_ROW_FUNCTIONS[name], dynamic=False)
    operands = x.requires_grad_(), weight.requires_grad_()
    return lambda: torch.autograd.grad(compiled(*operands), operands, gradient, allow_unused=True)
