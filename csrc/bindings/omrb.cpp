#include "core/omrb.h"

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

constexpr Layout kNhwc = Layout::nhwc;

// The arguments that both passes share, checked.
struct Paths {
  Paths(Call& call, const Tensor& z, const std::optional<Tensor>& dropout, const Tensor& affine,
        double eps)
      : map(shape_of(z)) {
    const auto [n, c, h, w] = call.nchw(z);
    call.check(z.numel() > 0, "the map is empty");
    problem = {call.dtype(), n * h * w, c, eps};
    inputs = {call.input("the map", z, map, kNhwc), call.input("dropout", dropout, map, kNhwc),
              call.input("affine", affine, {4, c}, Layout::nchw, accumulator(call.dtype()))};
  }

  Shape map;
  Omrb problem;
  OmrbInputs inputs;
};

std::tuple<Tensor, Tensor> omrb_forward(const Tensor& z, const std::optional<Tensor>& dropout,
                                        const Tensor& affine, double eps) {
  Call call("omrb", z);
  const Paths paths(call, z, dropout, affine, eps);
  Tensor normed = call.output(paths.map, kNhwc), vertical = call.output(paths.map, kNhwc);
  mbaops::omrb_forward(paths.problem, {paths.inputs, data_of(normed), data_of(vertical)}, call);
  return {normed, vertical};
}

std::tuple<Tensor, Tensor> omrb_backward(const Tensor& grad_normed, const Tensor& grad_vertical,
                                         const Tensor& z, const std::optional<Tensor>& dropout,
                                         const Tensor& affine, double eps) {
  Call call("omrb", z);
  const Paths paths(call, z, dropout, affine, eps);
  Tensor grad_z = call.output(paths.map, kNhwc);
  Tensor grad_affine = call.output(shape_of(affine), Layout::nchw, accumulator(call.dtype()));
  mbaops::omrb_backward(paths.problem,
                        {paths.inputs, call.input("a gradient", grad_normed, paths.map, kNhwc),
                         call.input("a gradient", grad_vertical, paths.map, kNhwc), data_of(grad_z),
                         data_of(grad_affine)},
                        call);
  return {grad_z, grad_affine};
}

MBAOPS_KERNEL(omrb_forward);
MBAOPS_KERNEL(omrb_backward);

}  // namespace
}  // namespace mbaops::bindings
