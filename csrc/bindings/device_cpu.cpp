#include "bindings/binding.h"

namespace mbaops::bindings {

DeviceScope enter_device(const Tensor&) { return {}; }

}  // namespace mbaops::bindings
