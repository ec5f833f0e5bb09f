// Picks the depthwise kernel that vectorises along the layout's innermost dimension.
#include "cpu/depthwise.h"

namespace mbaops {
namespace {

// With one channel, or maps of one pixel, the two layouts are the same memory.
bool is_planar(const Depthwise& p) {
  if (p.channels == 1) return true;
  return p.layout == Layout::planar && p.rows.in * p.cols.in * p.rows.out * p.cols.out > 1;
}

}  // namespace

void depthwise_forward(const Depthwise& p, const DepthwiseForward& data, Device& device) {
  is_planar(p) ? cpu::depthwise_planar_forward(p, data, device)
               : cpu::depthwise_interleaved_forward(p, data, device);
}

void depthwise_backward(const Depthwise& p, const DepthwiseBackward& data, Device& device) {
  is_planar(p) ? cpu::depthwise_planar_backward(p, data, device)
               : cpu::depthwise_interleaved_backward(p, data, device);
}

}  // namespace mbaops
