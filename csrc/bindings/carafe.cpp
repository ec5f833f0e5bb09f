#include "core/carafe.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

// The arguments that both passes share, checked.
struct Reassembly {
  Reassembly(Call& call, const Tensor& x, const Tensor& masks, int64_t kernel, int64_t groups,
             int64_t scale, bool from_logits, bool nhwc, bool masks_nhwc) {
    const auto [n, c, h, w] = call.nchw(x);
    call.check(kernel > 0 && kernel % 2 == 1 && scale > 0 && (kernel | scale) < 1024 &&
                   groups > 0 && c % groups == 0,
               "kernel_size, groups or scale_factor is out of range");
    call.check(x.numel() > 0, "x is empty");
    const Layout layout = layout_of(nhwc), mask_layout = layout_of(masks_nhwc);
    problem = {call.dtype(), layout, mask_layout, from_logits, n, c, h, w, kernel, groups, scale};
    const int64_t taps = groups * kernel * kernel;
    in = {n, c, h, w};
    out = {n, c, h * scale, w * scale};
    mask = from_logits ? Shape{n, taps * scale * scale, h, w} : Shape{n, taps, out[2], out[3]};
    x_data = call.input("x", x, in, layout);
    mask_data = call.input("masks", masks, mask, mask_layout);
  }

  Carafe problem;
  Shape in, out, mask;
  const void *x_data, *mask_data;
};

Tensor carafe_forward(const Tensor& x, const Tensor& masks, int64_t kernel, int64_t groups,
                      int64_t scale, bool from_logits, bool nhwc, bool masks_nhwc) {
  Call call("carafe", x);
  const Reassembly op(call, x, masks, kernel, groups, scale, from_logits, nhwc, masks_nhwc);
  Tensor out = call.output(op.out, op.problem.layout);
  mbaops::carafe_forward(op.problem, {op.x_data, op.mask_data, data_of(out)}, call);
  return out;
}

std::tuple<Tensor, Tensor> carafe_backward(const Tensor& grad_out, const Tensor& x,
                                           const Tensor& masks, int64_t kernel, int64_t groups,
                                           int64_t scale, bool from_logits, bool nhwc,
                                           bool masks_nhwc, bool want_x, bool want_masks) {
  Call call("carafe", x);
  const Reassembly op(call, x, masks, kernel, groups, scale, from_logits, nhwc, masks_nhwc);
  const Carafe& p = op.problem;
  Tensor grad_x = call.output_if(want_x, op.in, p.layout);
  Tensor grad_masks = call.output_if(want_masks, op.mask, p.mask_layout);
  mbaops::carafe_backward(p,
                          {call.input("the gradient", grad_out, op.out, p.layout), op.x_data,
                           op.mask_data, data_of(grad_x), data_of(grad_masks)},
                          call);
  return {grad_x, grad_masks};
}

MBAOPS_KERNEL(carafe_forward);
MBAOPS_KERNEL(carafe_backward);

}  // namespace
}  // namespace mbaops::bindings
