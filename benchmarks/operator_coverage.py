"""Checks every ATen operator that has a CUDA kernel for a shape rule and a work rule. Needs a CUDA build of torch."""

import argparse
import collections
import textwrap

import torch
from steptime._native import tracer

SOURCES = {
    "view": "views, which launch nothing",
    "rule": "steptime's own rule or kernel",
    "meta": "PyTorch's Meta kernel",
    "cpu": "the CPU kernel, run on zeros",
    "none": "none",
}
# They allocate or answer a question, and the tracer records no launch for them.
NO_LAUNCH = {"empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "record_stream", "_fused_sdp_choice",
             "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="name the operators that lack a rule")
    args = parser.parse_args()
    if torch.version.cuda is None:
        parser.error("a CPU build of torch does not say which operators have a CUDA kernel")

    shapes: dict[str, list[str]] = collections.defaultdict(list)
    work: dict[str, list[str]] = collections.defaultdict(list)
    for full_name in sorted(torch._C._dispatch_get_all_op_names()):
        if full_name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            name, _, overload = full_name.partition(".")
            source, has_rule = tracer.coverage(name, overload).split()
            name = name.removeprefix("aten::")
            shapes[SOURCES[source]].append(name)
            launches = source != "view" and name not in NO_LAUNCH
            work[("a work rule" if has_rule == "yes" else "none") if launches else "no launch"].append(name)

    print(f"torch {torch.__version__}: {sum(map(len, shapes.values()))} overloads with a CUDA kernel")
    for title, groups in ("Shapes", shapes), ("Work", work):
        print(title)
        for label, names in sorted(groups.items(), key=lambda group: -len(group[1])):
            print(f"  {len(names):5}  {label}")
        if args.list:
            print(
                textwrap.fill(
                    " ".join(sorted(set(groups["none"]))),
                    110,
                    initial_indent=" " * 9,
                    subsequent_indent=" " * 9,
                )
            )


if __name__ == "__main__":
    main()
