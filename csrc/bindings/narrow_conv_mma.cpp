#include "bindings/narrow_conv.h"

namespace mbaops::bindings {

MBAOPS_VARIANT(narrow_conv_mma_forward, narrow::forward<narrow_conv_mma_forward>);
MBAOPS_VARIANT(narrow_conv_mma_backward, narrow::backward<narrow_conv_mma_backward>);

}  // namespace mbaops::bindings
