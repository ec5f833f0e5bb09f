// Narrow 3x3 convolutions at stride 1 by Winograd's F(4x4, 3x3), which needs a quarter of the FMAs.
#pragma once

#include "cpu/narrow_conv/narrow_conv.h"

namespace mbaops::cpu::narrow {

// output = epilogue(convolution of the input + addends), with a padding equal to the dilation.
struct WinogradConv {
  // The dilation is a power of two up to 16. Above 1, the output must be float32, and have neither
  // addends nor an epilogue.
  int64_t rate;
  Parameter weight;
  bool transposed;
  ChannelPlanes input, output, addends;
  EpilogueView<float> epilogue;
  // Unless `grad_weight` is null, it gets the weight's gradient for this gradient of the
  // convolution. The output may then have no channels.
  ChannelPlanes grad_output;
  float* grad_weight = nullptr;
};

// Runs convolutions as one job. Either all of them want the weight's gradient, or none does.
//
// A value that is not finite spoils its whole tile, and not only the outputs that read it. This
// then returns false, and the caller has to compute the results in another way.
bool try_winograd(int64_t batch, const std::vector<WinogradConv>& convs, Device& device);

}  // namespace mbaops::cpu::narrow
