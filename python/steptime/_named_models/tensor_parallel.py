"""Splits a decoder's linear layers between GPUs, and its experts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from .._native.core import InputError
from .decoder import Decoder

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def change_hidden_states(change: Callable[[torch.Tensor], torch.Tensor], module: torch.nn.Module) -> None:
    def hook(_module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _gathered(mesh: DeviceMesh, as_local: bool, hidden: torch.Tensor) -> torch.Tensor:
    whole = DTensor.from_local(hidden, mesh, [Shard(1)]).redistribute(placements=[Replicate()])
    return whole.to_local() if as_local else whole


def _split(layer: torch.nn.Module, mesh: DeviceMesh, style: Any) -> None:
    """With LoRA, the half of the adapter on the split side is split too."""
    if not hasattr(layer, "base_layer"):
        parallelize_module(layer, mesh, style)
        return
    by_rows = isinstance(style, RowwiseParallel)
    parallelize_module(layer, mesh, {"base_layer": style, "lora_A.*" if by_rows else "lora_B.*": style})


def split_layers(decoder: Decoder, mesh: DeviceMesh, by_tokens: bool) -> None:
    """With `by_tokens`, each GPU holds its part of the sequence between the layers, and its part of the logits."""
    plan, name = decoder.tensor_plan(), type(decoder.model).__name__
    if not plan:
        raise InputError(f"transformers has no plan for splitting the attention of {name}, so tp must be 1")
    if decoder.key_heads() % mesh.size():
        raise InputError(f"tp={mesh.size()} must divide the {decoder.key_heads()} key-value heads of {name}")
    between = Shard(1) if by_tokens else Replicate()
    for block in decoder.blocks:
        for part_name, layers in plan.items():
            part = getattr(block, part_name, None)
            if part is None or not all(hasattr(part, layer) for layer in layers):
                continue  # it has experts
            for layer, by_rows in layers.items():
                _split(
                    getattr(part, layer),
                    mesh,
                    RowwiseParallel(output_layouts=between) if by_rows else ColwiseParallel(),
                )
            # Layers that share one distributed input share one reduction of its gradient.
            linear = {key for key, child in part.named_children() if type(child) is torch.nn.Linear}
            if by_tokens:
                change_hidden_states(functools.partial(_gathered, mesh, linear != set(layers)), part)
    table, head = decoder.model.get_input_embeddings(), decoder.model.get_output_embeddings()
    is_tied = table.weight is head.weight
    parallelize_module(table, mesh, RowwiseParallel(input_layouts=Replicate(), output_layouts=between))
    logits = Shard(-1) if by_tokens else Replicate()
    parallelize_module(head, mesh, ColwiseParallel(input_layouts=between, output_layouts=logits))
    if is_tied:
        head.weight = table.weight


def _exchange(rows: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    return torch.as_tensor(collectives.all_to_all_single_autograd(rows, None, None, mesh))


def spread_experts(experts: Any, mesh: DeviceMesh, sharing: DeviceMesh | None = None) -> None:
    """Each GPU keeps some, and gets as many rows from each other GPU. Those in `sharing` hold the same tokens."""
    if experts.num_experts % mesh.size():
        raise InputError(f"{mesh.size()} GPUs cannot share {experts.num_experts} experts evenly")
    experts.num_experts //= mesh.size()
    for name, whole in list(experts.named_parameters(recurse=False)):
        own = whole.new_empty(experts.num_experts, *whole.shape[1:])
        setattr(experts, name, torch.nn.Parameter(own, whole.requires_grad))
    run_own = experts.forward

    def forward(hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        tokens, each = chosen.shape
        own_tokens = -(-tokens // sharing.size()) if sharing else tokens
        places = torch.arange(-(-own_tokens * each // mesh.size()) * mesh.size(), device=hidden.device)
        received = _exchange(hidden[places % own_tokens], mesh)
        results = run_own(received, (places % experts.num_experts)[:, None], weights.new_ones(len(places), 1))
        back = _exchange(results, mesh)[: own_tokens * each].unflatten(0, (own_tokens, each))
        mixed = torch.bmm(weights[:own_tokens, None].to(back.dtype), back).squeeze(1).to(hidden.dtype)
        return collectives.all_gather_tensor(mixed, 0, sharing)[:tokens] if sharing else mixed

    experts.forward = forward
