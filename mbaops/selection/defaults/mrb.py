"""Rules for the MRB and the OMRB."""

from mbaops.selection.defaults.dense import PAIRING, SETUP, UPCAST, multiplies_under, pairing_pays
from mbaops.selection.defaults.rule import ONE_PASS, Rule

_TF32 = "cuDNN may use TF32, which cuBLAS may not"

RULES: dict[str, list[Rule]] = {
    "mrb_precision": [*UPCAST, Rule("upcast", SETUP, lambda p: multiplies_under(p, 12e6))],
    "mrb": [
        Rule(
            "fused_paired",
            PAIRING,
            lambda p: pairing_pays(p, p.pixels, p.out_channels, p.channels),
        ),
        Rule("fused", "the hidden map stays in the cache"),
        Rule("tensor_cores", "the hidden map stays in shared memory"),
        Rule(
            "expand_then_fused",
            "the hidden map moves twice instead of four times",
            # The kernel always multiplies for 256 output channels.
            lambda p: p.out_channels > 128,
        ),
        Rule("conv", _TF32, lambda p: p.cuda and p.float32),
        Rule("conv", "oneDNN's convolution beats its product", lambda p: not p.cuda and p.half),
        Rule("matmul", "the product adds the bias as it writes"),
    ],
    "mrb_backward": [
        Rule("stock", _TF32, lambda p: p.cuda and p.float32),
        Rule("stock", "oneDNN's convolution beats its product", lambda p: not p.cuda and p.half),
        Rule("matmul", "a 1x1 on an NHWC map is a matrix product"),
    ],
    "mrb_hidden": ONE_PASS,
    "omrb": [
        Rule("tensor_cores", "both norms and the hidden map stay on the chip"),
        Rule(
            "matmul",
            "before sm_80 only cuBLAS has tensor cores",
            lambda p: p.half and p.hardware.architecture < 80,
        ),
        Rule("parts", "both norms take one pass, and the MRB's last product adds the two paths"),
    ],
    "omrb_paths": ONE_PASS,
}
