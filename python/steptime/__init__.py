"""How long a PyTorch training step takes on a GPU, and whether it fits, without the GPU."""

from ._kernels.costs import Cost, register_cost
from ._native.core import InputError
from ._native.results import Report, Trace, estimate
from ._virtual_gpu import VirtualGpu, mark_step

__all__ = ["Cost", "InputError", "Report", "Trace", "VirtualGpu", "estimate", "mark_step", "register_cost"]
__version__ = "0.2.0"
