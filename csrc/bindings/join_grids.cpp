#include "core/join_grids.h"

#include "bindings/arguments.h"

namespace mbaops::bindings {
namespace {

using Tensors = std::vector<Tensor>;

// The problem without any data. `like` has the batch and the size of the joined map.
JoinGrids problem_of(const Call& call, const Tensor& like, const Tensors& parts, int64_t maps,
                     bool summed) {
  const auto [n, c, h, w] = call.nchw(like);
  call.check(like.numel() > 0 && maps >= 0 && maps <= std::ssize(parts), "a map is missing");
  JoinGrids p{call.dtype(), n, summed, static_cast<int>(maps), {}, {nullptr, summed ? c : 0, h, w}};
  for (const Tensor& part : parts) {
    const auto [batch, channels, height, width] = call.nchw(part);
    const bool is_map = std::ssize(p.parts) < maps;
    call.check(part.numel() > 0 && batch == n && (!summed || channels == c) &&
                   (!is_map || (height == h && width == w)),
               "a map or a grid has the wrong shape");
    p.parts.push_back({nullptr, channels, height, width});
    if (!summed) p.joined.channels += channels;
  }
  return p;
}

Shape joined_shape(const JoinGrids& p) {
  return {p.batch, p.joined.channels, p.joined.height, p.joined.width};
}

// The first `maps` parts are maps, and the others grids.
Tensor join_grids_forward(const Tensors& parts, int64_t maps, bool summed) {
  Call call("join_grids", first_part(parts));
  JoinGrids p = problem_of(call, parts[0], parts, maps, summed);
  for (size_t i = 0; i < parts.size(); ++i) {
    p.parts[i].data = const_cast<void*>(call.input("a part", parts[i], shape_of(parts[i])));
  }
  Tensor out = call.output(joined_shape(p));
  p.joined.data = data_of(out);
  mbaops::join_grids_forward(p, call);
  return out;
}

// Returns the gradients of the parts, of which it reads only the shapes.
Tensors join_grids_backward(const Tensor& grad, const Tensors& parts, int64_t maps, bool summed) {
  Call call("join_grids", grad);
  JoinGrids p = problem_of(call, grad, parts, maps, summed);
  call.check(!summed || maps == 0, "a summed map takes the output's gradient as it is");
  p.joined.data = const_cast<void*>(call.input("the gradient", grad, joined_shape(p)));
  Tensors grads;
  for (size_t i = 0; i < parts.size(); ++i) {
    p.parts[i].data = data_of(grads.emplace_back(call.output(shape_of(parts[i]))));
  }
  mbaops::join_grids_backward(p, call);
  return grads;
}

MBAOPS_KERNEL(join_grids_forward);
MBAOPS_KERNEL(join_grids_backward);

}  // namespace
}  // namespace mbaops::bindings
