// The activations that kernels fuse. mbaops/reference/activation.py holds the same numbers.
#pragma once

namespace mbaops {

enum class Activation { none, relu, relu6, prelu, hardswish, silu };

}  // namespace mbaops
