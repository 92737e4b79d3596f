"""flash-attn's public functions, over PyTorch's own operators for the same kernels. The names of the arguments are that
package's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from .._native import tracer

Tensor = torch.Tensor
NO_WINDOW = (-1, -1)
WIDTH_MULTIPLE = 8


@dataclasses.dataclass
class _Packing:
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    longest_query: int
    longest_key: int


def _note(message: str) -> None:
    if not torch.compiler.is_compiling():
        tracer.assume("attention", message)


def _attend(
    version: int, operands: tuple[Tensor, Tensor, Tensor], packing: _Packing | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The result and its log-sum-exp. The operands have their heads after their positions."""
    if operands[0].dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only supports the fp16 and bf16 data types")
    width = operands[2].shape[-1]
    if extra := -width % WIDTH_MULTIPLE:
        operands = pad(operands[0], (0, extra)), pad(operands[1], (0, extra)), pad(operands[2], (0, extra))
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in operands)
    sizes = packing or _Packing(None, None, q.shape[1], k.shape[1])
    lengths = sizes.query_offsets, sizes.key_offsets, sizes.longest_query, sizes.longest_key
    dropout, causal = options.get("dropout_p", 0.0), options["causal"]
    left, right = (None if side is None or side < 0 else side for side in options["window_size"])
    if options["softcap"]:
        _note("The time of flash attention's softcap is not counted.")
    if version > 2 and left is None and right is None and q.shape[-3] == k.shape[-3]:
        _note(f"FlashAttention {version} is priced as cuDNN's attention, which uses the same instructions.")
        q, k, v = (x if packing else x.transpose(1, 2) for x in (q, k, v))
        out, sums, *_ = torch.ops.aten._cudnn_attention_forward(q, k, v, None, *lengths, True, dropout, causal)
        out = out if packing else out.transpose(1, 2)
    else:
        if version > 2:
            _note(f"With a window or a cache, FlashAttention {version} is priced as FlashAttention 2, which is slower.")
        rest = {"window_size_left": left, "window_size_right": right, "alibi_slopes": options.get("alibi_slopes")}
        out, sums, *_ = torch.ops.aten._flash_attention_forward(q, k, v, *lengths, dropout, causal, False, **rest)
    return out[..., :width] if extra else out, sums


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    version: int = 2,
    **_: Any,
) -> Any:
    options = {"dropout_p": dropout_p, "causal": causal, "window_size": window_size, "softcap": softcap}
    out, sums = _attend(version, (q, k, v), None, options | {"alibi_slopes": alibi_slopes})
    return (out, sums, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    version: int = 2,
    **_: Any,
) -> Any:
    if k.dim() != q.dim():
        raise NotImplementedError("steptime does not model flash attention on a paged cache")
    # A length that is given as a tensor makes the host wait, as it does in the package.
    packing = _Packing(cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k))
    options = {"dropout_p": dropout_p, "causal": causal, "window_size": window_size, "softcap": softcap}
    out, sums = _attend(version, (q, k, v), packing, options | {"alibi_slopes": alibi_slopes})
    return (out, sums, None) if return_attn_probs else out


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **rest: Any) -> Any:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **rest)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: int | Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    **others: Any,
) -> Any:
    if others.get("block_table") is not None or others.get("page_table") is not None:
        raise NotImplementedError("steptime does not model flash attention on a paged cache")
    length = k_cache.shape[1]
    if isinstance(cache_seqlens, int):
        length = min(length, cache_seqlens + (0 if k is None else k.shape[1]))
    elif cache_seqlens is not None:
        _note("flash_attn_with_kvcache is taken to read its whole cache.")
    keys, values = k_cache[: len(q), :length], v_cache[: len(q), :length]
    out, sums = _attend(2, (q, keys, values), None, {"causal": causal, "window_size": window_size, "softcap": 0})
    return (out, sums) if others.get("return_softmax_lse") else out


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    """The rows that the masks keep, their indices, the sequences' offsets, the longest length and the used lengths."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, used = (mask.sum(-1, dtype=torch.int32) for mask in (kept, attention_mask))
    indices = kept.flatten().nonzero().flatten()
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    rows = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return torch.unflatten(rows.index_put_((indices,), hidden_states), 0, (batch, seqlen))


ATTENTION: list[Callable[..., Any]] = [
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_qkvpacked_func,
    flash_attn_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_with_kvcache,
]
PADDING: list[Callable[..., Any]] = [index_first_axis, unpad_input, pad_input]
