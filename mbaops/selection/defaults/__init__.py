"""The table of defaults: every rule that says which candidate is fastest.

For each op, the first row wins whose candidate can run the problem and whose condition holds. If
no row does, stock PyTorch runs. The CPU's thresholds were fitted on two cores of an AMD Zen 5,
with AVX-512 and with AVX2. Those for a GPU are estimates that no hardware has checked.
"""

from mbaops.selection.defaults import aspp, dense, depthwise, espnet, general, mrb

DEFAULTS = {
    op: rules
    for family in (dense, depthwise, mrb, espnet, aspp, general)
    for op, rules in family.RULES.items()
}


def wins_anywhere(op: str) -> bool:
    """Whether stock PyTorch is no contender on any GPU, so that first use need not time it.

    For these ops it moves many times the bytes that our kernels do.
    """
    return op in ("carafe", "omrb_paths") or op.startswith("upsample_")
