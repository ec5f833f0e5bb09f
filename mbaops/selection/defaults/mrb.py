"""Rules for the MRB and the OMRB."""

from mbaops.selection.defaults.dense import PAIRING, SETUP, UPCAST, multiplies_under, pairing_pays
from mbaops.selection.defaults.rule import ONE_PASS, Rule

RULES: dict[str, list[Rule]] = {
    "mrb_precision": [*UPCAST, Rule("upcast", SETUP, lambda p: multiplies_under(p, 12e6))],
    "mrb": [
        Rule(
            "fused_paired",
            PAIRING,
            lambda p: pairing_pays(p, p.pixels, p.out_channels, p.channels),
        ),
        Rule(
            "fused",
            "the hidden map stays in the cache",
            # On a GPU one block walks the whole hidden width, so a wide one needs many pixels.
            lambda p: not p.cuda or p.operand[0] <= 256 or p.pixels >= 16 * p.operand[0],
        ),
        Rule("conv", "cuDNN may use TF32, which cuBLAS may not", lambda p: p.cuda and p.float32),
        Rule("conv", "oneDNN's convolution beats its product", lambda p: not p.cuda and p.half),
        Rule("matmul", "the product adds the bias as it writes"),
    ],
    "mrb_backward": [
        Rule("stock", "cuDNN may use TF32, which cuBLAS may not", lambda p: p.cuda and p.float32),
        Rule("stock", "oneDNN's convolution beats its product", lambda p: not p.cuda and p.half),
        Rule("matmul", "a 1x1 on an NHWC map is a matrix product"),
    ],
    "mrb_hidden": ONE_PASS,
    "omrb_paths": ONE_PASS,
}
