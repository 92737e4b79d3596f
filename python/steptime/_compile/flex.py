"""The stand-in for flex_attention's kernels: the blocks that they compute, and what they do to each score."""

import ast
import collections
import json
import math
from typing import Any

import torch

from .._native import core, tracer
from .._native.source import location
from .block_masks import unrecorded

_FREE_CALLS = {"full", "to", "broadcast_to"}


def _statements(body: list[ast.stmt], in_mask: bool = False) -> Any:
    """Each with whether it runs only in blocks that the mask cuts."""
    for node in body:
        if isinstance(node, ast.If):
            yield from _statements(node.body, in_mask or "IS_FULL_BLOCKS" in ast.unparse(node.test))
        else:
            yield node, in_mask


def _user_calls(helpers: list[ast.FunctionDef]) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """What the score function and the mask function do for each score, by the name of the call. Inductor inlines them
    as assignments to tmp0, tmp1 and so on. A value that varies with the query or the key alone costs little."""
    counts: tuple[collections.Counter[str], collections.Counter[str]] = collections.Counter(), collections.Counter()
    for helper in (helper for helper in helpers if helper.name.endswith("block_mn")):
        axes = {"m": {"m"}, "n": {"n"}} | {name: {"m", "n"} for name in ("qk", "qkT", "ds", "dsT", "pre_mod_scores")}
        for node, in_mask in _statements(helper.body):
            if not isinstance(node, ast.Assign) or not (target := ast.unparse(node.targets[0])).startswith("tmp"):
                continue
            parts = list(ast.walk(node.value))
            axes[target] = set().union(*(axes.get(part.id, ()) for part in parts if isinstance(part, ast.Name)))
            for part in parts if len(axes[target]) == 2 else ():
                name = getattr(part.func, "attr", "") if isinstance(part, ast.Call) else ""
                if isinstance(part, ast.BinOp | ast.Compare) or (name and name not in _FREE_CALLS):
                    counts[in_mask][name] += 1
    return counts


def _work_of(calls: collections.Counter[str]) -> tuple[float, float]:
    """Simple operations, and exponentials or their like, as the cost model weighs any fused kernel's calls."""
    findings = {"elements": 1, "row_length": 1, "tiled": 0, "divisions": 0, "calls": calls, "accesses": []}
    figures = json.loads(core.triton_figures(json.dumps(findings)))
    return figures["arithmetic"], figures["functions"]


class FlexKernel:
    def __init__(self, function: ast.FunctionDef, helpers: list[ast.FunctionDef]) -> None:
        self._parameters = [parameter.arg for parameter in function.args.args]
        # One argument serves for several of them where they are the same tensor.
        assignments = (node for node in function.body if isinstance(node, ast.Assign))
        sources = ((ast.unparse(node.targets[0]), ast.unparse(node.value)) for node in assignments)
        self._operands = {name: source for name, source in sources if source in self._parameters}
        constants = (node for node in function.body if isinstance(node, ast.AnnAssign) and node.value is not None)
        self._constants = {ast.unparse(node.target): ast.unparse(node.value or node) for node in constants}
        score_calls, mask_calls = _user_calls(helpers)
        self._loads = score_calls["load"]
        self._score_work, self._mask_work = _work_of(score_calls), _work_of(mask_calls)

    def tensors_in(self, args: tuple[Any, ...]) -> dict[str, torch.Tensor]:
        named = dict(zip(self._parameters, args, strict=False))
        tensors = {name: named[source] for name, source in self._operands.items() if source.startswith("arg_")}
        return tensors | {name: value for name, value in named.items() if name.startswith("out_ptr")}

    def figures(self, tensors: dict[str, torch.Tensor]) -> dict[str, float]:
        computed, counted, cut = self._shares(tensors)
        arithmetic, functions = (a + cut * b for a, b in zip(self._score_work, self._mask_work, strict=True))
        shares = {"computed_share": computed, "counted_share": counted}
        return shares | {"score_arithmetic": arithmetic, "score_functions": functions, "score_loads": self._loads}

    def _shares(self, tensors: dict[str, torch.Tensor]) -> tuple[float, float, float]:
        """Of all blocks, those computed, and those counted with no causal discount; of the computed, those masked.

        The mask lists, for each row of blocks, how many are partly and how many wholly kept.
        """
        counts = [tensors[name] for name in ("KV_NUM_BLKS", "FULL_KV_NUM_BLKS") if tensors[name].numel()]
        with unrecorded():
            known = all(tracer.has_values(count) for count in counts)
            counts = [count.cpu().float() for count in counts if known]
            means = [float(count.mean()) for count in counts]
            first_row = [float(count[..., 0].max()) for count in counts]
        if not (kept := sum(means)):
            message = "The block mask of flex_attention is not known here, so every block is counted."
            tracer.assume("attention", message, location(), warning=True)
            return 1, 1, 0
        keys = tensors["K"].shape[-2]
        blocks = math.ceil(keys / int(self._constants["SPARSE_KV_BLOCK_SIZE"]))
        # The first queries of a causal mask see a part of one block. Its mirror image shares the diagonal.
        is_causal = first_row[0] == sum(first_row) == 1 and tensors["Q"].shape[-2] == keys
        counted = max(2 * kept - 1, kept) if is_causal else kept
        return min(kept / blocks, 1), min(counted / blocks, 1), means[0] / kept
