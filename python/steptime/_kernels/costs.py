"""Costs that users declare for their own operators and kernels."""

import dataclasses
import math
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Cost:
    """The work of one call: a multiply-add is 2 FLOPs, and bytes are those to and from GPU memory.

    With `matmul`, the FLOPs run on tensor cores where the first input's dtype allows, and count in matmul_flops.
    """

    flops: float = 0
    bytes: float = 0
    matmul: bool = False

    def __post_init__(self) -> None:
        if not all(math.isfinite(amount) and amount >= 0 for amount in (self.flops, self.bytes)):
            raise ValueError(f"a cost's FLOPs and bytes must be finite and not negative: {self}")


CostFunction = Callable[..., Cost]
registered: dict[str, CostFunction] = {}
listeners: list[Callable[[str], None]] = []


def register_cost(name: str, cost: CostFunction) -> None:
    """Price an operator by `cost`, which gets the operator's arguments.

    `name` is the one that the report lists it under: "mylib::op" for a torch.library operator (define it first),
    "triton::kernel" for a Triton kernel. It changes nothing in a real run.
    """
    if "::" not in name or name.startswith("aten::"):
        raise ValueError(f"expected the name of your own operator, such as 'mylib::op', not {name!r}")
    registered[name] = cost
    for listener in listeners:
        listener(name)
