#include "core/grid_layers.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

using Tensors = std::vector<Tensor>;

Shape output_shape(const Call& call, const GridLayers& p, const Tensor& grid) {
  const auto [n, c, h, w] = call.nchw(grid);
  return {n, p.out_channels, h, w};
}

// `parameters` holds the weights, and then perhaps the biases and the slopes.
GridLayers problem_of(Call& call, const Tensors& grids, const Tensors& parameters) {
  const size_t count = grids.size();
  call.check(
      count <= kMostGridLayers && (parameters.size() == count || parameters.size() == 3 * count),
      "the number of grids or of parameters is wrong");
  const auto [outs, ins, rows, columns] = call.nchw(parameters[0]);
  GridLayers p{call.dtype(), std::get<0>(call.nchw(grids[0])), ins, outs, static_cast<int>(count)};
  for (size_t i = 0; i < count; ++i) {
    const auto [n, c, h, w] = call.nchw(grids[i]);
    call.check(grids[i].numel() > 0 && outs > 0, "a map is empty");
    GridLayer& layer = p.layers[i];
    layer = {h * w, call.input("a grid", grids[i], {p.batch, ins, h, w}),
             parameter(call, "a weight", parameters[i], {outs, ins, 1, 1})};
    if (parameters.size() == count) continue;
    layer.bias = parameter(call, "a bias", parameters[count + i], {outs});
    layer.slope = parameter(call, "a slope", parameters[2 * count + i], {outs});
  }
  return p;
}

// Returns the outputs, then the sums.
Tensors grid_layers_forward(const Tensors& grids, const Tensors& parameters) {
  Call call("grid_layers", first_part(grids));
  GridLayers p = problem_of(call, grids, parameters);
  Tensors outs;
  for (int i = 0; i < 2 * p.count; ++i) {
    GridLayer& layer = p.layers[i % p.count];
    outs.push_back(call.output(output_shape(call, p, grids[i % p.count]), Layout::nchw,
                               i < p.count ? p.dtype : accumulator(p.dtype)));
    (i < p.count ? layer.out : layer.sums) = data_of(outs.back());
  }
  mbaops::grid_layers_forward(p, call);
  return outs;
}

// Returns the gradients of the grids, then those of the parameters.
Tensors grid_layers_backward(const Tensors& grads, const Tensors& sums, const Tensors& grids,
                             const Tensors& parameters) {
  Call call("grid_layers", first_part(grids));
  GridLayers p = problem_of(call, grids, parameters);
  call.check(grads.size() == grids.size() && sums.size() == grids.size(),
             "each grid needs a gradient and its sums");
  const DType wide = accumulator(p.dtype);
  Tensors outs;
  for (int i = 0; i < p.count; ++i) {
    const Shape shape = output_shape(call, p, grids[i]);
    p.layers[i].out = const_cast<void*>(call.input("a gradient", grads[i], shape));
    p.layers[i].sums = const_cast<void*>(call.input("sums", sums[i], shape, Layout::nchw, wide));
    p.layers[i].grad_x = data_of(outs.emplace_back(call.output(shape_of(grids[i]))));
  }
  for (int i = 0; i < std::ssize(parameters); ++i) {
    GridLayer& layer = p.layers[i % p.count];
    void** targets[] = {&layer.grad_weight, &layer.grad_bias, &layer.grad_slope};
    outs.push_back(call.output(shape_of(parameters[i]), Layout::nchw, wide));
    *targets[i / p.count] = data_of(outs.back());
  }
  mbaops::grid_layers_backward(p, call);
  return outs;
}

MBAOPS_KERNEL(grid_layers_forward);
MBAOPS_KERNEL(grid_layers_backward);

}  // namespace
}  // namespace mbaops::bindings
