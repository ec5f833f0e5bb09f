// Keeps page faults out of the CPU kernels: faulting a fresh output in can take several times as
// long as computing it.
#pragma once

#include "bindings/binding.h"

namespace mbaops::bindings {

// A CPU tensor of `bytes`; null where there is no memory for it.
AtenTensorHandle allocate_on_host(const Shape& shape, const Shape& strides, int32_t dtype,
                                  int64_t bytes);

}  // namespace mbaops::bindings
