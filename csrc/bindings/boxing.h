// Registers C++ functions as raw ops. It does what torch's TORCH_BOX does, except that the seven
// arguments of an epilogue in a schema reach the function as one.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <tuple>

namespace mbaops::bindings {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// In a schema: Tensor? mean, Tensor? variance, Tensor? weight, Tensor? bias, Tensor? slope,
// float eps, int activation.
struct EpilogueArguments {
  OptionalTensor mean, variance, weight, bias, slope;
  double eps;
  int64_t activation;
};

namespace boxing {

template <class T>
constexpr uint64_t kArguments = std::is_same_v<T, EpilogueArguments> ? 7 : 1;
template <class T>
constexpr uint64_t kResults = 1;
template <class... T>
constexpr uint64_t kResults<std::tuple<T...>> = sizeof...(T);

// The elements of a braced list are evaluated in order, so they pop the stack in order.
template <class T>
T pop(StableIValue*& next) {
  if constexpr (std::is_same_v<T, EpilogueArguments>) {
    auto array = [&] { return pop<OptionalTensor>(next); };
    return {array(), array(), array(), array(), array(), pop<double>(next), pop<int64_t>(next)};
  } else {
    return torch::stable::detail::to<T>(*next++);
  }
}

template <class T>
void push(StableIValue*& next, const T& result) {
  if constexpr (kResults<T> > 1) {
    std::apply([&](const auto&... each) { (push(next, each), ...); }, result);
  } else {
    *next++ = torch::stable::detail::from(result);
  }
}

template <class Result, class... T>
void call(Result (*function)(T...), StableIValue* stack, uint64_t arguments, uint64_t results) {
  STD_TORCH_CHECK(arguments == (kArguments<std::decay_t<T>> + ...) && results == kResults<Result>,
                  "mbaops: an op's schema does not match the compiled library");
  StableIValue* next = stack;
  const std::tuple<std::decay_t<T>...> values{pop<std::decay_t<T>>(next)...};
  push(stack, std::apply(function, values));
}

}  // namespace boxing

// Adds a kernel to this library's list, which library.cpp hands to torch's dispatcher.
using BoxedKernel = void (*)(StableIValue*, uint64_t, uint64_t);
bool add_kernel(const char* name, BoxedKernel kernel);

}  // namespace mbaops::bindings

// Implements torch.ops.mbaops.<name>, whose schema stands in mbaops/ops, with a function. Variants
// of one op share a function template: MBAOPS_VARIANT(conv_per_tap, convolve<per_tap>).
#define MBAOPS_VARIANT(name, ...)                                                   \
  [[maybe_unused]] static const bool name##_added = ::mbaops::bindings::add_kernel( \
      #name, [](StableIValue* stack, uint64_t arguments, uint64_t results) {        \
        ::mbaops::bindings::boxing::call(&__VA_ARGS__, stack, arguments, results);  \
      })

// The same for a function that has the op's name.
#define MBAOPS_KERNEL(function) MBAOPS_VARIANT(function, function)
