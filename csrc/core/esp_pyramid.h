// The pyramid of an ESP block. Arm a = 0..4 reads the reduced map with a 3x3 window of dilation
// 2^a, zeros outside:
//   dense:      arm[a] = conv3x3(reduced, weights[a])
//   separable:  arm[a] = conv1x1(depthwise3x3(reduced, depthwise[a]), weights[a])
//   out = epilogue(cat(arm0, arm1, arm1 + arm2, arm1 + arm2 + arm3, arm1 + ... + arm4) + residual)
#pragma once

#include "core/narrow_conv.h"

namespace mbaops {

constexpr int kEspArms = 5;

// Maps are dense NCHW, have `dtype`, and are aligned only to their element size. The reduced map
// and arms 1 to 4 have `channels`; arm 0 has `first_channels`. No extent is zero.
struct EspPyramid {
  DType dtype;
  int64_t batch, channels, first_channels, height, width;
  bool separable;
  // Each is a dense (arm_channels(a), channels, 3, 3) array, or (arm_channels(a), channels) where
  // separable.
  Parameter weights[kEspArms];
  // Each is a dense (channels, 3, 3) array where the arms are separable, and otherwise absent.
  Parameter depthwise[kEspArms];
  // Whether a GPU may round fp32 operands to TF32.
  bool tf32;

  MBAOPS_HOST_DEVICE int64_t arm_channels(int arm) const { return arm ? channels : first_channels; }
  // The output channel at which an arm's slice starts.
  MBAOPS_HOST_DEVICE int64_t arm_start(int arm) const {
    return arm ? first_channels + (arm - 1) * channels : 0;
  }
  MBAOPS_HOST_DEVICE int64_t out_channels() const { return arm_start(kEspArms); }
};

// In training the epilogue is empty, and norm_act follows.
struct EspPyramidForward {
  const void* reduced;
  const void* residual;  // shaped like out; may be null
  Epilogue epilogue;
  void* out;
};

// grad_out is the gradient before the epilogue, and so that of the residual too. Every gradient is
// written; those of the weights have accumulator(dtype). grad_depthwise is null unless separable.
struct EspPyramidBackward {
  const void* grad_out;
  const void* reduced;
  void* grad_reduced;
  void* grad_weights[kEspArms];
  void* grad_depthwise[kEspArms];
};

using EspPyramidForwardKernel = void(const EspPyramid&, const EspPyramidForward&, Device&);
using EspPyramidBackwardKernel = void(const EspPyramid&, const EspPyramidBackward&, Device&);

// The Winograd variant is for the CPU. It takes dense arms that accumulate in float, and throws
// std::invalid_argument otherwise.
EspPyramidForwardKernel esp_pyramid_forward, esp_pyramid_winograd_forward;
EspPyramidBackwardKernel esp_pyramid_backward, esp_pyramid_winograd_backward;

// On a GPU's tensor cores, the pyramid of a 1x1 convolution, or of a 3x3 at stride 2 and padding 1.
// The reduced map is never stored in NCHW, so neither problem has its data.
void esp_block(const NarrowConv& reduce, const EspPyramid& pyramid, const EspPyramidForward& data,
               Device& device);

}  // namespace mbaops
